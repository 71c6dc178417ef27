"""A lone tokenizer.model, against SentencePiece itself and against transformers."""

import io
from pathlib import Path

import pytest
import sentencepiece
from support.checkpoints import edit_json, write_model

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.checkpoints.files import Files
from samebits.text.tokenizer import Tokenizer

TEXTS = ["The terms of this License", "two  spaces\tand\nlines ", "naïve 東京 🙂 2026", "a<x>b"]
LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
LLAMA |= {"remove_extra_whitespaces": False, "user_defined_symbols": ["<x>"], "vocab_size": 500}


def train(folder, **changes):
    lines = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, **LLAMA | changes
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("adds_space", [True, False])
def test_texts_get_the_ids_that_sentencepiece_gives(adds_space, tmp_path):
    own, tokenizer = train(tmp_path, add_dummy_prefix=adds_space), Tokenizer(Files(tmp_path))
    for text in TEXTS:
        assert tokenizer.encode(text) == own.encode(text, add_bos=True)
        assert tokenizer.decode(own.encode(text)) == text


@pytest.mark.parametrize("settings", [{"legacy": True}, {"legacy": False, "add_eos_token": True}])
def test_special_and_added_tokens_are_as_in_transformers(settings, tmp_path):
    from transformers import AutoTokenizer

    train(tmp_path)
    added = {"500": {"content": "<|end|>", "special": True, "normalized": False}}
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, **settings)
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), Tokenizer(Files(tmp_path))
    for text in (*TEXTS, " leading", "one</s>two<|end|> three"):
        assert ours.encode(text) == theirs.encode(text)


def test_a_model_with_one_takes_text_and_a_grammar(tmp_path):
    (write_model(tmp_path, vocab_size=500) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").unlink(missing_ok=True)
    own, form = train(tmp_path), StructuredOutputsParams(choice=["License", "東京"])
    [output] = LLM(tmp_path).generate(TEXTS[0], SamplingParams(seed=0, structured_outputs=form))
    assert output.prompt_token_ids == own.encode(TEXTS[0], add_bos=True)
    assert output.outputs[0].text in ("License", "東京")


def test_a_file_of_another_kind_is_named_and_leaves_the_model_with_token_ids(tmp_path, caplog):
    train(tmp_path, model_type="unigram")
    assert not Tokenizer(Files(tmp_path)).present
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert not Tokenizer(Files(tmp_path)).present
    assert caplog.text.count("tokenizer.model is not used") == 2
