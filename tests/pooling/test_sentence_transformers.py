"""Models that sentence-transformers has saved, against that library's own results."""

import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.checkpoints import edit_json, write_model
from support.driving import greedy, run
from support.gguf_files import converted, rewrite, save_original
from support.pooling import MINILM, TEXTS, add_modules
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
