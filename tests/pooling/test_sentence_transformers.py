"""Models that sentence-transformers has saved, against that library's own results."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.checkpoints import edit_json, write_model
from support.driving import greedy, run
from support.gguf_files import converted, rewrite, save_original
from support.pooling import MINILM, TEXTS, add_modules, save_with_head
from transformers import AutoModelForSequenceClassification

from samebits import LLM, PoolingParams
from samebits.text.tokenizer import Tokenizer

SOME, CUT = [TEXTS[0], TEXTS[-1]], {"truncate_prompt_tokens": -1, "use_tqdm": False}


def assert_embeds_alike(folder):
    with LLM(folder, kv_cache_dtype="float32", convert="embed") as llm:
        found = [output.outputs.data for output in llm.embed(SOME, **CUT)]
    expected = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32}).encode(SOME)
    assert np.array(found) == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def qwen3(tmp_path):
    folder = write_model(tmp_path / "qwen3", "qwen3", np.float32, pad_token_id=0)
    edit_json(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
    return folder


@pytest.mark.parametrize("prompts", [{}, {"prompts": {"a": "Embed."}, "default_prompt_name": "a"}])
def test_a_chat_models_texts_go_through_its_template(qwen3, tmp_path, prompts):
    model = SentenceTransformer(str(qwen3), **prompts)
    model.max_seq_length = 90
    model.save(str(tmp_path / "saved"))
    assert_embeds_alike(tmp_path / "saved")


def save_pipeline(body, folder, pooling, *later, **settings):
    """sentence-transformers' own save of a body, a pooling and the modules after it."""
    edit_json(body / "tokenizer_config.json", pad_token="<|endoftext|>", chat_template=None)
    first = modules.Transformer(str(body), max_seq_length=90)
    pipeline = [first, modules.Pooling(first.get_embedding_dimension(), **pooling), *later]
    SentenceTransformer(modules=pipeline, **settings).save(str(folder))
    return folder


MODES = ("lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean")
PROMPTED = {"prompts": {"a": "Embed: "}, "default_prompt_name": "a"}


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_in_any_chunks(qwen3, tmp_path, include_prompt):
    pooling = {"pooling_mode": MODES, "include_prompt": include_prompt}
    folder = save_pipeline(qwen3, tmp_path / "saved", pooling, **PROMPTED)
    assert_embeds_alike(folder)
    whole, chunked = (LLM(folder, max_num_batched_tokens=x).embed(SOME, **CUT) for x in (512, 5))
    assert [x.outputs for x in chunked] == [x.outputs for x in whole]


def test_older_flags_join_their_modes_in_a_fixed_order(qwen3, tmp_path):
    folder = save_pipeline(qwen3, tmp_path / "saved", {})
    flags = ("lasttoken", "weightedmean_tokens", "mean_tokens", "max_tokens", "cls_token")
    older = {f"pooling_mode_{flag}": True for flag in flags} | {"word_embedding_dimension": 1}
    (folder / "1_Pooling/config.json").write_text(json.dumps(older))
    assert_embeds_alike(folder)


def test_embeddinggemmas_shape_with_its_dense_modules(tmp_path):
    changes = {"use_bidirectional_attention": True, "sliding_window": 20}
    body = save_with_head(tmp_path / "body", "gemma3", **changes)
    hidden = json.loads((body / "config.json").read_text())["hidden_size"]
    later = [
        modules.Dense(hidden, 70, bias=False, activation_function=None),
        modules.Dense(70, 50),
        modules.Dense(50, 21, activation_function=torch.nn.ReLU()),
        modules.Normalize(),
    ]
    assert_embeds_alike(folder := save_pipeline(body, tmp_path / "saved", {}, *later))

    llm, weights = LLM(folder), folder / "3_Dense/model.safetensors"
    [before] = llm.embed(SOME[0], **CUT)
    assert llm.embed(SOME, **CUT)[0].outputs == before.outputs and len(before.outputs.data) == 21
    assert llm.encode("ab", pooling_task="token_embed")[0].outputs.data.shape[1] == hidden
    save_file({name: -x for name, x in load_file(weights).items()}, weights)
    llm.update_weights(folder)
    fresh = LLM(folder)
    assert llm.fingerprint == fresh.fingerprint != before.fingerprint
    assert llm.embed(SOME[0])[0].outputs == fresh.embed(SOME[0])[0].outputs != before.outputs

    edit_json(folder / "3_Dense/config.json", activation_function="my.Tanh")
    with pytest.raises(ValueError, match=r"activation_function in 3_Dense/config\.json"):
        LLM(folder)


def test_a_rerankers_pairs_go_through_its_template(qwen3, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(qwen3, num_labels=1).save_pretrained(qwen3)
    model = CrossEncoder(str(qwen3), max_length=90)
    model.save(str(tmp_path / "saved"))
    outputs = LLM(tmp_path / "saved", kv_cache_dtype="float32").score("Who?", SOME, **CUT)
    expected = model.predict([("Who?", text) for text in SOME])
    assert [output.outputs.score for output in outputs] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM)


def test_special_tokens_can_be_left_out_and_the_file_may_have_an_older_name(minilm, tmp_path):
    minilm.save(str(tmp_path))
    older = (tmp_path / "sentence_bert_config.json").rename(
        tmp_path / "sentence_xlm-roberta_config.json"
    )
    edit_json(older, max_seq_length=20, processing_kwargs={"text": {"add_special_tokens": False}})
    assert_embeds_alike(tmp_path)


def test_an_adapters_folder_has_its_own_pooling(minilm, tmp_path):
    minilm.save(str(tmp_path / "base"))
    model = SentenceTransformer(str(tmp_path / "base"))
    model.add_adapter(LoraConfig(target_modules=["query"], init_lora_weights=False))
    model.save(str(tmp_path / "adapter"))
    edit_json(tmp_path / "adapter/1_Pooling/config.json", pooling_mode="cls")
    assert not (tmp_path / "adapter/config.json").exists()
    assert_embeds_alike(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"query_expansion": {"length": 32}}, "query_expansion"),
        ({"transformer_task": "fill-mask"}, "transformer_task"),
        ({"config_args": {"is_causal": False}}, r"config_args\.is_causal"),
        ({"processing_kwargs": {"text": {"split_special_tokens": True}}}, "split_special_tokens"),
        (
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "method_output_name",
        ),
    ],
)
def test_any_other_setting_is_refused_by_name(copy, settings, named):
    add_modules(copy, {"pooling_mode": "mean"}, **settings)
    with pytest.raises(ValueError, match=rf"{named} in sentence_bert_config\.json"):
        LLM(copy).embed("a")


def chance_of_yes(llm, tokens, yes, no):
    [logprobs] = run(llm, tokens, greedy(1, logprobs=-1)).outputs[0].logprobs
    return 1 / (1 + np.exp(logprobs[no].logprob - logprobs[yes].logprob))


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_reranks_by_two_of_its_tokens(tmp_path, tied):
    folder = write_model(tmp_path, "qwen3", tie_word_embeddings=tied)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "is_original_qwen3_reranker": True,
    }
    reranker = LLM(folder, hf_overrides=overrides | {"classifier_from_token": ["n", "y"]})
    [output], ids = reranker.score("Who?", "Rain."), reranker.get_tokenizer().encode("yn")
    expected = chance_of_yes(LLM(folder), output.prompt_token_ids, *ids)
    assert output.outputs.score == pytest.approx(expected, abs=1e-5)


def test_a_gguf_reranker_fills_its_template(tiny, tmp_path):
    original = LLM(save_original(tmp_path / "original", "qwen3"))
    head = original.engine.parts.weights.ledger.tensors.read(
        "lm_head.weight", (48, 32), 7, 9, (32,)
    )
    metadata = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    metadata |= {
        "tokenizer.chat_template.rerank": "a{query}b{document}c",
        "tokenizer.ggml.model": "gpt2",
    }
    metadata |= {"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.tokens": list("abcde")}
    added = {"cls.output.weight": head.astype(np.float32)}
    path = rewrite(
        converted("qwen3", tmp_path), tmp_path / "rank.gguf", metadata=metadata, added=added
    )
    [output] = LLM(path).score("d", "ee")
    assert output.prompt_token_ids == [0, 3, 1, 4, 4, 2]
    assert output.outputs.score == pytest.approx(
        chance_of_yes(original, [0, 3, 1, 4, 4, 2], 7, 8), abs=1e-5
    )


@pytest.mark.parametrize("has_template", [False, True])
def test_a_long_query_is_tokenised_no_more_often_for_more_documents(
    qwen3, monkeypatch, has_template
):
    AutoModelForSequenceClassification.from_pretrained(qwen3, num_labels=1).save_pretrained(qwen3)
    if has_template:
        CrossEncoder(str(qwen3)).save(str(qwen3))
    llm, query, lengths, encode = LLM(qwen3), "a" * 5000, [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *x: (lengths.append(len(x[1])), encode(*x))[1])
    params = PoolingParams(truncate_prompt_tokens=40)
    scoring = llm.engine.intake.pooling.check_scoring(query, list(map(str, range(50))), params)
    assert len(scoring.requests) == 50 and sum(length >= 5000 for length in lengths) == 1
