"""A GGUF file's tokenizer and template, against those of the model that it was made of."""

import base64
import json
from pathlib import Path

import pytest
from support.checkpoints import REAL
from support.gguf_files import converted, rewrite
from support.serving import HI

from samebits import LLM
from samebits.chat.template import ChatTemplate
from samebits.checkpoints.files import Files
from samebits.checkpoints.opening import open_checkpoint
from samebits.text.tokenizer import Tokenizer

TEXTS = [
    "It's 12345 o'clock, and THEY'RE   late.\n\n\tSo?\r\n",
    "Привет, мир! 你好，世界。こんにちは 안녕하세요",
    "مرحبا بالعالم नमस्ते दुनिया สวัสดี 🦙🚀 Ⅷ ½",
    " <|im_start|>user\nnaïve café<|im_end|> ",
]


def metadata_of(files, pre):
    """The metadata in which llama.cpp's converter lists a byte-level vocabulary."""
    own = Tokenizer(files)
    tokens = [own.library.id_to_token(i) for i in range(own.size)]
    listed = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*tokens, "[PAD]"],
        "token_type": [3 if i in own.special else 1 for i in range(own.size)] + [5],
        "merges": [
            x if isinstance(x, str) else " ".join(x)
            for x in json.loads(own.source)["model"]["merges"]
        ],
        "eos_token_id": tokens.index(
            own.named.get("eos_token", "</s>" if "roberta" in pre else "<|endoftext|>")
        ),
    }
    metadata = {f"tokenizer.ggml.{key}": x for key, x in listed.items()}
    return metadata | {"tokenizer.chat_template": own.config.get("chat_template")}


def opened(tmp_path, metadata):
    return open_checkpoint(
        rewrite(converted("llama", tmp_path), tmp_path / "own.gguf", metadata=metadata)
    )


@pytest.mark.parametrize(("model", "pre"), [(REAL, "smollm"), ("openai-community/gpt2", "gpt-2")])
def test_ids_text_and_chat_are_those_of_the_original(model, pre, tmp_path):
    original = Files(model)
    checkpoint = opened(tmp_path, metadata_of(original, pre))
    found, expected = Tokenizer(checkpoint.files), Tokenizer(original)
    assert (found.size, found.special) == (expected.size, expected.special)
    for text in TEXTS:
        assert found.encode(text) == expected.encode(text)
        assert b"".join(map(found.token_bytes, found.encode(text))).decode() == text
    if model == REAL:
        assert ChatTemplate(checkpoint.files, found).render(HI) == ChatTemplate(
            original, expected
        ).render(HI)
        assert checkpoint.config["eos_token_id"] == [0, 2]


@pytest.mark.parametrize(
    ("pre", "same_as"),
    [
        ("refact", "smollm"),
        ("pixtral", "tekken"),
        ("llama-v3", "llama-bpe"),
        ("falcon3", "llama-bpe"),
    ],
)
@pytest.mark.full
def test_other_names_of_a_pre_tokenizer(pre, same_as, tmp_path):
    metadata = metadata_of(Files(REAL), pre)
    found, expected = (
        Tokenizer(opened(tmp_path, metadata | {"tokenizer.ggml.pre": x}).files)
        for x in (pre, same_as)
    )
    assert list(map(found.encode, TEXTS)) == list(map(expected.encode, TEXTS))


@pytest.mark.full
@pytest.mark.parametrize("model", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_the_encoders_tokenizers_with_their_pairs(model, tmp_path):
    expected = Tokenizer(original := Files(model))
    source = json.loads(expected.source)
    if source["model"].get("unk_id") is None:
        metadata = metadata_of(original, "roberta-bpe")
    else:
        tokens, scores = map(list, zip(*source["model"]["vocab"], strict=True))
        listed = {"model": "t5", "tokens": tokens, "scores": scores, "unknown_token_id": 3}
        listed |= {"token_type": [3, 3, 3, 2] + [1] * (len(tokens) - 4)}
        listed |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
        listed["precompiled_charsmap"] = base64.b64decode(
            source["normalizer"]["precompiled_charsmap"]
        )
        metadata = {f"tokenizer.ggml.{key}": x for key, x in listed.items()}
    found = Tokenizer(opened(tmp_path, metadata).files)
    assert list(map(found.encode, TEXTS)) == list(map(expected.encode, TEXTS))
    assert found.library.encode(*TEXTS[:2]).ids == expected.library.encode(*TEXTS[:2]).ids


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "▁ab": -4}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    listed = {"model": "llama", "tokens": tokens, "bos_token_id": 1, "eos_token_id": 2}
    listed |= {
        "token_type": [2, 3, 3, 6, 6] + [1] * 8,
        "scores": [0.0] * 5 + [*map(float, pieces.values())],
    }
    tokenizer = Tokenizer(
        opened(tmp_path, {f"tokenizer.ggml.{k}": x for k, x in listed.items()}).files
    )
    ids = tokenizer.encode("abc abé</s>")
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>", "</s>"]
    assert tokenizer.decode(ids[1:-1]) == "abc abé"


def test_a_pre_tokenizer_that_was_not_checked_asks_for_the_original(tiny, tmp_path):
    path = Path(opened(tmp_path, metadata_of(Files(REAL), "viking")).name)
    with pytest.raises(ValueError, match=r"pre-tokenizer viking.* in the option tokenizer"):
        LLM(path)
    llm = LLM(path, tokenizer=tiny, speculative_config={"model": str(path)})
    assert llm.get_tokenizer().encode("a") == LLM(tiny).get_tokenizer().encode("a")


def test_kimis_tiktoken_file_against_tiktoken(tmp_path):
    import tiktoken

    from samebits.checkpoints.gguf.tokenizer import KIMI

    own = Tokenizer(Files(REAL))
    spelt = {bytes([byte]) for byte in range(256)}
    longer = (own.token_bytes(i) for i in range(own.size) if i not in own.special)
    ranks = {x: rank for rank, x in enumerate([*sorted(spelt), *(x for x in longer if len(x) > 1)])}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    special = {"<|im_start|>": len(ranks) + 3, "<|im_end|>": len(ranks) + 5}
    added = {i: {"content": token, "special": True} for token, i in special.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=special)
    ours = Tokenizer(Files(tmp_path))
    for text in [*TEXTS, "中文Latin混排 camelCaseWords"]:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
