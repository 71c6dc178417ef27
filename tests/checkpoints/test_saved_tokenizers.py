"""Tokenizers that are spread over several files, against transformers."""

import json

import pytest
from support.checkpoints import REAL, edit_json
from support.driving import greedy, run
from tokenizers import Tokenizer as Library
from tokenizers import models, normalizers
from transformers import AutoTokenizer

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.checkpoints.files import Files
from samebits.text.tokenizer import Tokenizer

TEXT = "He'S  <new> 1234 cafe\u0301 <|im_end|> <think>天气<|endoftext|>\r\n\n<pad>!"
NEW = 261  # the first free id


def configure(drop=(), **changes):
    return lambda folder: edit_json(folder / "tokenizer_config.json", drop, **changes)


def write(name, **values):
    return lambda folder: edit_json(folder / name, **values)


def as_merges(folder):
    Tokenizer(Files(REAL)).library.model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def resave(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<new>"])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)


LISTED = configure(added_tokens_decoder={NEW: {"content": "<new>", "special": False}})
LAYOUTS = {
    "added_tokens_decoder": [LISTED],
    "other flags": [configure(added_tokens_decoder={2: {"content": "<|im_end|>", "rstrip": True}})],
    "a gap in the ids": [configure(added_tokens_decoder={290: {"content": "<new>"}})],
    "added_tokens.json": [write("added_tokens.json", **{"<new>": NEW})],
    "added_tokens.json, displaced": [LISTED, write("added_tokens.json", **{"<pad>": NEW})],
    "a new pad_token": [configure(pad_token="<pad>")],
    "an ordinary token as pad_token": [configure(pad_token="!")],
    "an entry": [configure(pad_token={"__type": "AddedToken", "content": "<new>", "lstrip": True})],
    "additional_special_tokens": [configure(additional_special_tokens=["<new>", "<pad>"])],
    "extra_special_tokens by name": [configure(extra_special_tokens={"image_token": "<new>"})],
    "special_tokens_map.json": [write("special_tokens_map.json", eos_token={"content": "<new>"})],
    "special_tokens_map.json, displaced": [
        LISTED,
        write("special_tokens_map.json", eos_token="<pad>"),
    ],
    "split_special_tokens": [configure(split_special_tokens=True)],
    "add_bos_token": [configure(add_bos_token=True)],
    "saved again": [resave],
    "Qwen's merges": [as_merges, configure(["eos_token"], tokenizer_class="Qwen2Tokenizer")],
    "GPT-2's merges": [as_merges, configure(["bos_token"], tokenizer_class="GPT2Tokenizer")],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_and_special_tokens_are_those_of_transformers(copy, layout):
    for edit in LAYOUTS[layout]:
        edit(copy)
    ours, theirs = Tokenizer(Files(copy)), AutoTokenizer.from_pretrained(copy)
    tokens = theirs.encode(TEXT)
    assert ours.encode(TEXT) == tokens and ours.decode(tokens) == theirs.decode(tokens)
    assert ours.named == theirs.special_tokens_map and ours.size == len(theirs)
    assert ours.special >= set(theirs.all_special_ids)


def test_a_listed_token_reaches_prompts_and_grammars(copy):
    configure(added_tokens_decoder={NEW: {"content": "novel"}})(copy)
    llm = LLM(copy)
    assert run(llm, "novel", greedy(1)).prompt_token_ids == [NEW]
    form = StructuredOutputsParams(regex="[a-z]{5}")
    params = SamplingParams(temperature=0, structured_outputs=form, logit_bias={NEW: 100})
    [choice] = run(llm, "a", params).outputs
    assert (choice.token_ids[0], choice.text) == (NEW, "novel")


def test_a_prepended_space_follows_each_special_token_as_tokenizer_json_says(copy):
    """TinyLlama was trained so. transformers 5 rebuilds the tokenizer, and gives none."""
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4}
    library = Library(models.BPE(vocabulary, []))
    library.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    library.add_special_tokens(["<unk>", "<s>", "</s>"])
    library.save(str(copy / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    (copy / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = Tokenizer(Files(copy)), AutoTokenizer.from_pretrained(copy)
    assert (ours.encode("a</s>a"), theirs.encode("a</s>a")) == ([3, 4, 2, 3, 4], [3, 4, 2, 4])
    assert ours.named == theirs.special_tokens_map
