"""Checkpoints as they are really saved, and as they break."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import edit_json, edit_tensors, read_tensors
from support.driving import answer, greedy, random_tokens, run

from samebits import LLM

PROMPT = random_tokens(20)
INDEX = "model.safetensors.index.json"


def result(folder, **options):
    return answer(run(LLM(folder, **options), PROMPT, greedy()))


def shard(folder):
    """Two shards that both hold every tensor, but zeros for those that are not theirs."""
    tensors = read_tensors(folder)
    owner = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    (folder / "model.safetensors").unlink()
    for file in {*owner.values(), "consolidated.safetensors"}:
        save_file(
            {k: x if owner[k] == file else np.zeros_like(x) for k, x in tensors.items()},
            folder / file,
        )
    edit_json(folder / INDEX, weight_map=owner)


def test_each_tensor_comes_only_from_the_file_that_the_index_names(copy, tiny):
    shard(copy)
    assert result(copy) == result(tiny)
    assert LLM(copy).fingerprint == LLM(tiny).fingerprint


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "model.safetensors").unlink(), "lacks the weights file model.safetensors"),
        (lambda x: truncate(x / "model.safetensors", -10), "model.safetensors is truncated"),
        (lambda x: truncate(x / "model.safetensors", 0), "model.safetensors is truncated"),
        (lambda x: (shard(x), (x / "part-1.safetensors").unlink()), "part-1.safetensors"),
        (lambda x: (shard(x), save_file({}, x / "part-1.safetensors")), "part-1.* lacks it"),
        (lambda x: edit_json(x / INDEX, weight_map={"a": "../x"}), "outside the checkpoint"),
        (lambda x: edit_tensors(x, {"lm_head.weight": None}), "lacks the tensor lm_head.weight"),
        (lambda x: edit_tensors(x, {"model.norm.weight": np.ones(99, "f")}), r"norm.weight .*99"),
        (lambda x: edit_tensors(x, {"model.norm.weight": np.ones(100, "b")}), "norm.weight is I8"),
        (lambda x: (x / "config.json").unlink(), "no config.json"),
        (lambda x: truncate(x / "config.json", 30), "config.json is not valid JSON"),
        (lambda x: truncate(x / "tokenizer.json", 30), "tokenizer.json is not a valid"),
        (
            lambda x: edit_json(x / "tokenizer_config.json", added_tokens_decoder=[1]),
            "tokenizer_config.json .*is not a valid",
        ),
        (lambda x: edit_json(x / "tokenizer_config.json", chat_template=3), "chat_template must"),
        (lambda x: edit_json(x / "config.json", drop=["hidden_size"]), "hidden_size .* missing"),
        (lambda x: edit_json(x / "generation_config.json", top_p=3), "generation_config.*top_p"),
    ],
)
def test_damage_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message):
        LLM(copy)


def test_a_tied_head(copy, tiny, caplog):
    embedding = read_tensors(copy)["model.embed_tokens.weight"]
    edit_json(copy / "config.json", tie_word_embeddings=True)
    assert result(copy) == result(tiny) and "but they differ" in caplog.text
    caplog.clear()
    edit_tensors(copy, {"lm_head.weight": embedding})
    stored = result(copy)
    edit_tensors(copy, {"lm_head.weight": None})
    assert result(copy) == stored != result(tiny) and not caplog.text
