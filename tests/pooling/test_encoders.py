"""BERT and its relatives, against transformers."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support.checkpoints import edit_json, edit_tensors, read_tensors
from support.driving import drain, ids, poison_new_blocks, random_tokens, run
from support.pooling import (
    E5,
    ENCODERS,
    MINILM,
    MPNET,
    RERANKER,
    SENTIMENT,
    TEXTS,
    add_modules,
    reference_rows,
    save_with_head,
)
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from samebits import LLM, PoolingParams
from samebits.checkpoints.files import Files
from samebits.text.tokenizer import Tokenizer

QUIET = {"use_tqdm": False}
OTHER_DECODERS = ("llama", "qwen2", "gemma2", "phi3", "olmo3", "granite", "mixtral", "gpt_oss")
RAW = PoolingParams(task="token_embed", use_activation=False)
TOKENS = [*random_tokens(140), 1, 7, 0, *random_tokens(30)]  # each family's padding token too


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.fixture
def bert(folders, tmp_path):
    return shutil.copytree(folders["bert"], tmp_path / "bert")


@pytest.fixture(scope="module")
def minilm():
    with LLM(MINILM) as llm:
        yield llm


@pytest.mark.parametrize("family", ENCODERS)
def test_rows_are_transformers(family, folders):
    expected = reference_rows(folders[family], TOKENS)
    with LLM(folders[family]) as llm:
        assert abs(run(llm, TOKENS, RAW).outputs.data - expected).max() < 1e-4
        mean = run(llm, TOKENS, PoolingParams()).outputs.embedding
    assert abs(mean - unit(expected.mean(0))).max() < 1e-5


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_heads_are_transformers(family, head, tmp_path):
    folder = save_with_head(tmp_path, family, head, num_labels=3)
    expected = reference_rows(folder, TOKENS, head)
    with LLM(folder) as llm:
        [logits] = llm.reward(ids(TOKENS), **QUIET)
        probs = run(llm, TOKENS, PoolingParams()).outputs.probs
    assert abs(logits.outputs.data - expected.reshape(-1, 3)).max() < 1e-4
    assert abs(probs - torch.tensor(expected).softmax(-1).numpy()).max() < 1e-5


def test_a_classifier_of_the_mean_with_every_bias(tmp_path):
    head, biases = "ForSequenceClassification", ("norm", "attention", "mlp", "classifier")
    changes = {f"{name}_bias": True for name in biases} | {"classifier_pooling": "mean"}
    folder = save_with_head(tmp_path, "modernbert", head, num_labels=3, **changes)
    [logits] = LLM(folder).reward(ids(TOKENS), **QUIET)
    assert abs(logits.outputs.data - reference_rows(folder, TOKENS, head)).max() < 1e-4
    with pytest.raises(ValueError, match="trained with: the mean"):
        LLM(folder, pooler_config={"pooling_type": "ALL"})


def test_modernberts_released_config_layout(folders, tmp_path):
    folder = shutil.copytree(folders["modernbert"], tmp_path / "older")
    older = {"global_rope_theta": 160000.0, "local_rope_theta": 50.0}
    older |= {"global_attn_every_n_layers": 2, "position_embedding_type": "absolute"}
    edit_json(folder / "config.json", rope_parameters=None, layer_types=None, **older)
    assert (
        run(LLM(folder), TOKENS, RAW).outputs
        == run(LLM(folders["modernbert"]), TOKENS, RAW).outputs
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"use_bidirectional_attention": True, "sliding_window": 23}),
        *(pytest.param(x, {"is_causal": False}, marks=pytest.mark.full) for x in OTHER_DECODERS),
        ("qwen3", {"is_causal": False}),
        ("mistral", {"is_causal": False, "sliding_window": 11}),
    ],
)
def test_a_decoder_that_attends_both_ways(family, changes, tmp_path):
    folder = save_with_head(tmp_path, family, **changes)
    expected, llm = reference_rows(folder, TOKENS), LLM(folder, max_num_batched_tokens=16)
    assert abs(expected[:9] - reference_rows(folder, TOKENS[:9])).max() > 0.01
    assert abs(run(llm, TOKENS, RAW).outputs.data - expected).max() < 1e-4
    with pytest.raises(ValueError, match="no head to generate with"):
        llm.generate("a")


@pytest.mark.parametrize("family", ["lfm2", "gemma4", "gpt2", "ouro"])
def test_other_decoders_refuse_to_attend_both_ways(family, folders):
    with pytest.raises(ValueError, match=r"is_causal in config\.json"):
        LLM(folders[family], hf_overrides={"is_causal": False})


@pytest.mark.parametrize(
    ("family", "rows", "quantization"),
    [
        *(("bert", rows, x) for rows in ("CLS", "MEAN") for x in (None, "int8", "int4")),
        ("mpnet", "MEAN", None),
        ("modernbert", "MEAN", None),
    ],
)
def test_no_batch_order_or_thread_count_moves_a_bit(family, rows, quantization, folders):
    prompts = [ids(random_tokens(n, n)) for n in (1, 2, 15, 16, 17, 47, 49, 64, 65, 130, 290)]
    options = {"quantization": quantization, "pooler_config": {"pooling_type": rows}}
    with LLM(folders[family], threads=1, max_num_seqs=1, **options) as lone:
        expected = [output.outputs for output in lone.embed(prompts, **QUIET)]
    for schedule in ({"threads": 3, "block_size": 2}, {"threads": 2, "max_num_batched_tokens": 7}):
        with LLM(folders[family], **options, **schedule) as llm:
            poison_new_blocks(llm)
            for index in reversed(range(len(prompts))):
                llm.engine.add_request(str(index), prompts[index], PoolingParams())
            outputs, steps = drain(llm.engine)
        assert llm.fingerprint == lone.fingerprint
        assert [outputs[str(index)].outputs for index in range(len(prompts))] == expected
        assert max(len(step.grants) for step in steps) > 3
        assert sum(len(step.grants) for step in steps) == len(prompts)  # each ran whole


def released_embeddings(name, texts, longest):
    """Embeddings as the model cards compute them."""
    batch = AutoTokenizer.from_pretrained(name)(
        texts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
    )
    with torch.no_grad():
        rows = AutoModel.from_pretrained(name)(**batch)[0] * batch.attention_mask[..., None]
    return torch.nn.functional.normalize(rows.sum(1)).numpy()


@pytest.mark.parametrize(
    ("name", "longest"),
    [(MINILM, 256), (E5, 512), (MPNET, 384)],
)
@pytest.mark.full
def test_released_embeddings(name, longest):
    texts = [*TEXTS, TEXTS[-1] * 5]
    with LLM(name) as llm:
        outputs = llm.embed(texts, truncate_prompt_tokens=-1, **QUIET)
        assert llm.embed(texts[1], **QUIET)[0].outputs == outputs[1].outputs
    found = np.array([output.outputs.embedding for output in outputs])
    assert abs(found - released_embeddings(name, texts, longest)).max() < 1e-5
    assert len(outputs[-1].prompt_token_ids) == longest


@pytest.mark.full
def test_released_sentiment():
    outputs = LLM(SENTIMENT).classify(texts := [*TEXTS, "A lovely film."], **QUIET)
    batch = AutoTokenizer.from_pretrained(SENTIMENT)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)(**batch).logits
    found = np.array([output.outputs.probs for output in outputs])
    assert abs(found - logits.softmax(-1).numpy()).max() < 1e-5 and found[-1, 1] > 0.99


@pytest.mark.parametrize("kept", [-1, 40, 41])
@pytest.mark.full
def test_released_scores_have_the_activation_that_the_checkpoint_names(kept):
    queries, documents = (
        [TEXTS[0], TEXTS[4], TEXTS[4], TEXTS[1]],
        [TEXTS[1], TEXTS[0], TEXTS[4] * 4, "a"],
    )
    with LLM(RERANKER) as llm:
        outputs = llm.score(queries, documents, truncate_prompt_tokens=kept, **QUIET)
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    for query, document, output in zip(queries, documents, outputs, strict=True):
        cut = {"truncation": "longest_first", "max_length": 512 if kept == -1 else kept}
        pair = tokenizer(query, document, return_tensors="pt", **cut)
        assert output.prompt_token_ids == pair.input_ids[0].tolist()
        assert output.outputs.score == pytest.approx(model(**pair).logits.item(), abs=1e-4)
    assert outputs[0].outputs.score > 5  # no sigmoid


@pytest.mark.parametrize(
    ("file", "keys", "has_sigmoid"),
    [
        ("config.json", {}, True),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, False),
        ("config_sentence_transformers.json", {"activation_fn": "torch.nn.Identity"}, False),
    ],
)
def test_a_scores_activation(file, keys, has_sigmoid, tmp_path):
    head = "ForSequenceClassification"
    edit_json(save_with_head(tmp_path, "roberta", head, num_labels=1) / file, **keys)
    with LLM(tmp_path) as llm:
        [output] = llm.score("query", "document", **QUIET)
    logit = torch.tensor(reference_rows(tmp_path, output.prompt_token_ids, head))
    expected = logit.sigmoid() if has_sigmoid else logit
    assert output.outputs.score == pytest.approx(expected.item(), abs=1e-5)


def test_without_a_head_a_score_is_the_cosine(minilm):
    vectors = released_embeddings(MINILM, TEXTS, 256)
    found = [output.outputs.score for output in minilm.score(TEXTS[0], TEXTS[1:], **QUIET)]
    assert found == pytest.approx(vectors[1:] @ vectors[0], abs=1e-5)


def test_dimensions_are_cut_before_normalising(minilm):
    [whole], [cut] = (
        minilm.embed(TEXTS[0], PoolingParams(dimensions=x), **QUIET) for x in (None, 9)
    )
    assert cut.outputs.embedding == pytest.approx(unit(whole.outputs.data[:9]), abs=1e-6)


def test_truncating_the_left_keeps_the_special_tokens(minilm):
    params = PoolingParams(truncate_prompt_tokens=5, truncation_side="left")
    [cut], [short] = minilm.embed(TEXTS[0], params, **QUIET), minilm.embed("in Berlin?", **QUIET)
    assert (cut.prompt_token_ids, cut.outputs) == (short.prompt_token_ids, short.outputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed(["a", "a " * 300]), "prompt 1: .* is 256 .* truncate_prompt_tokens"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=257), "at most max_model_len"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=2), "at least 3"),
        (lambda llm: llm.embed("a", PoolingParams(dimensions=385)), "from 1 to 384"),
        (lambda llm: llm.embed([None]), "a prompt must be"),
        (lambda llm: llm.embed("a", colour=1), "unknown keyword colour"),
        (lambda llm: llm.classify("a"), "cannot classify; its tasks: embed"),
        (lambda llm: llm.generate("a"), "no head to generate with; it can only embed"),
        (lambda llm: llm.score(["a", "b"], ["c", "d", "e"]), "one for each of the 3"),
        (lambda llm: llm.score("a", ["b", "a " * 300]), "pair 1: "),
    ],
)
def test_refusals(minilm, call, message):
    with pytest.raises(ValueError, match=message):
        call(minilm)
    assert not minilm.engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("pooling", "row"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 0),
        ({"pooling_mode_lasttoken": True}, -1),
        ({"pooling_mode": "cls"}, 0),
    ],
)
@pytest.mark.parametrize("later", [(), ("Normalize",)])
def test_module_files_choose_the_row_the_norm_and_the_length(bert, pooling, row, later):
    with LLM(bert) as plain, LLM(add_modules(bert, pooling, *later, max_seq_length=20)) as llm:
        [output] = llm.embed(ids(TOKENS), truncate_prompt_tokens=-1, **QUIET)
    expected = reference_rows(bert, TOKENS[:20])[row]
    assert abs(output.outputs.data - (unit(expected) if later else expected)).max() < 1e-4
    assert llm.fingerprint != plain.fingerprint


def test_the_default_prompt_and_lower_case(bert):
    add_modules(bert, {}, do_lower_case=True)
    named = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    edit_json(bert / "config_sentence_transformers.json", **named)
    with LLM(bert) as llm:
        [output] = llm.embed("Ab", **QUIET)
        assert output.prompt_token_ids == llm.get_tokenizer().encode("q: ab")


@pytest.mark.parametrize(
    ("pooling", "later", "message"),
    [
        ({"pooling_mode_median": True}, (), "pooling_mode in 1_Pooling/config.json .*median"),
        ({}, ("LSTM",), "type in modules.json is .*LSTM"),
        ({}, ("Normalize", "Dense"), "Dense.* after Normalize"),
    ],
)
def test_other_modules_are_refused_by_name(bert, copy, pooling, later, message):
    with pytest.raises(ValueError, match=message):
        LLM(add_modules(bert, pooling, *later))
    with LLM(add_modules(copy, pooling, *later)) as llm:
        assert llm.generate("It still generates", **QUIET)
        with pytest.raises(ValueError, match=message):
            llm.embed("a")


def test_the_names_of_older_checkpoints(bert, folders, caplog):
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in read_tensors(bert).items()
    }
    save_file(renamed | {"cls.predictions.bias": np.zeros(3)}, bert / "model.safetensors")
    edit_json(bert / "config.json", architectures=["BertForMaskedLM"])
    with LLM(bert) as llm, LLM(folders["bert"]) as usual:
        assert run(llm, TOKENS, RAW).outputs == run(usual, TOKENS, RAW).outputs
    assert "no place" not in caplog.text


def test_a_vocabulary_without_tokenizer_json(tmp_path):
    files = Files(MINILM)
    for path in files.fetch("vocab.txt", "tokenizer_config.json"):
        shutil.copy(path, tmp_path)
    older, usual = Tokenizer(Files(tmp_path)), Tokenizer(files)
    assert list(map(older.encode, TEXTS)) == list(map(usual.encode, TEXTS))


def test_rows_that_are_not_finite_are_an_error(bert):
    edit_tensors(bert, {"embeddings.LayerNorm.bias": np.full(100, np.nan, np.float32)})
    with LLM(bert) as llm, pytest.raises(RuntimeError, match=r"prompt 0: .* not finite"):
        llm.embed("a", **QUIET)
