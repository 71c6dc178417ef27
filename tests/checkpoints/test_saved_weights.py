"""Weights in the ways that transformers and PyTorch save them."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import TINY, edit_json, edit_tensors, read_tensors, write_model
from support.driving import greedy, random_tokens, run
from support.reference import assert_like_transformers
from transformers import AutoModelForCausalLM

from samebits import LLM
from samebits.backends.cpu.backend import CpuBackend
from samebits.checkpoints.opening import open_checkpoint
from samebits.config import EngineConfig
from samebits.loading.model import open_model

INDEX = "model.safetensors.index.json"


def take_model(folder):
    """The model, in a folder that no longer has its weights."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    (folder / "model.safetensors").unlink()
    return model


def only_the_head(model, folder):
    tensors = {k: x for k, x in model.state_dict().items() if "embed_tokens" not in k}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def shards_and_then_whole(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    model.save_pretrained(folder)
    assert (folder / INDEX).exists()


def an_index_that_is_out_of_step(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    index["lm_head.weight"] = index.pop("model.norm.weight")
    edit_json(folder / INDEX, weight_map=index)


def under_another_name(model, folder):
    model.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    edit_json(folder / "config.json", transformers_weights="best.safetensors")


def pickled_shards(model, folder):
    """Each shard's tensors are views of one storage, as a trainer's flat buffers are."""
    tensors, index = list(model.state_dict().items()), {}
    for i, part in enumerate((dict(tensors[:5]), dict(tensors[5:]))):
        flat = torch.cat([x.ravel() for x in part.values()]).half()
        views = flat.split([x.numel() for x in part.values()])
        shard = {k: view.view(x.shape) for (k, x), view in zip(part.items(), views, strict=True)}
        torch.save(shard | {f"steps{i}": torch.tensor([3])}, folder / f"part-{i}.bin")
        index |= dict.fromkeys(part, f"part-{i}.bin")
    edit_json(folder / "pytorch_model.bin.index.json", weight_map=index, metadata={})


WAYS = {
    "whole": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="100KB"),
    "float64": lambda model, folder: model.double().save_pretrained(folder),
    "inner model": lambda model, folder: model.model.save_pretrained(folder),
    "pickle": lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model.bin"),
}
WAYS |= {
    way.__name__: way
    for way in (
        only_the_head,
        shards_and_then_whole,
        an_index_that_is_out_of_step,
        under_another_name,
        pickled_shards,
    )
}


@pytest.mark.parametrize("way", WAYS)
def test_it_loads_as_in_transformers(tmp_path, way):
    folder = write_model(tmp_path, "qwen2", tie_word_embeddings=True)
    model = take_model(folder)
    model.model.embed_tokens.weight = model.lm_head.weight
    WAYS[way](model, folder)
    assert_like_transformers(folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"architectures": ["FSDPQwen2ForCausalLM"]}),
        ("llama", {"architectures": ["LLaMAForCausalLM"], "hidden_act": "swish"}),
        ("ministral", {"layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_other_names_for_a_family(tmp_path, family, changes):
    assert_like_transformers(write_model(tmp_path, family, **changes))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_config_without_a_context_length(tmp_path, family):
    edit_json(write_model(tmp_path, family) / "config.json", ["max_position_embeddings"])
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).config.max_position_embeddings
    loader = open_model(open_checkpoint(tmp_path), CpuBackend(1), EngineConfig())
    assert loader.dry_model.max_len == expected


def test_a_pickle_runs_no_code_and_is_never_misread(copy):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(copy / "ran"),)

    tensors, path = take_model(copy).state_dict(), copy / "pytorch_model.bin"
    torch.save(tensors | {"trap": Trap()}, path)
    with pytest.raises(ValueError, match="mkdir, and code in a checkpoint is never run"):
        LLM(copy)
    assert not (copy / "ran").exists()
    torch.save(tensors | {"lm_head.weight": torch.ones(100, 301).T}, path)
    with pytest.raises(ValueError, match="not contiguous"):
        LLM(copy)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"cannot read the weights file .*pytorch_model\.bin"):
        LLM(copy)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_an_exit_gate_is_never_quantised(tmp_path, quantization):
    """A huge weight on a channel that is always zero would round its neighbours away."""
    folder = shutil.copytree(TINY / "ouro", tmp_path / "model")
    tensors = read_tensors(folder)
    norm, gate = "model.norm.weight", "model.early_exit_gate.weight"

    def depths(weight):
        tensors[norm][0], tensors[gate][0, 0] = 0, weight
        edit_tensors(folder, tensors)
        llm = LLM(folder, quantization=quantization)
        return run(llm, random_tokens(20), greedy(30, exit_threshold=0.6)).outputs[0].exit_loops

    expected = depths(0)
    assert depths(1000) == expected and len(set(expected)) > 1
