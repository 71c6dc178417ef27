"""Released checkpoints whose names or quantised forms transformers reads, but does not write."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import edit_json, edit_tensors, rename_tensors
from support.driving import answer, chosen_logprobs, greedy, random_tokens, run
from support.families import CONFIGS, COSTLY, as_transformers_config, auto_class, save_family
from support.gguf_files import DEEPSEEK_FP8, save_original
from support.reference import assert_like_transformers, error_against_transformers

from samebits import LLM
from samebits.backends.cpu.backend import CpuBackend
from samebits.checkpoints.config.multimodal import text_config
from samebits.checkpoints.config.settings import Settings
from samebits.checkpoints.opening import open_checkpoint
from samebits.checkpoints.tensors.dummy import DummyTensors
from samebits.models import find_family
from samebits.weights.dry import DryWeights

PROMPT = [token % 45 for token in random_tokens(30)]


def scores(folder):
    with LLM(folder, kv_cache_dtype="float32") as llm:
        output = run(llm, PROMPT, greedy(1, prompt_logprobs=0))
    return np.array(chosen_logprobs(output.prompt_logprobs, PROMPT))


def quantized_copy(folder, to, pattern, quantize, **config):
    """Copy a model. `quantize` gives the tensors in place of each one that matches the pattern."""
    shutil.copytree(folder, to)
    tensors = load_file(to / "model.safetensors")
    for name in list(filter(re.compile(pattern).search, tensors)):
        tensors |= quantize(name, tensors.pop(name))
    save_file(tensors, to / "model.safetensors")
    edit_json(to / "config.json", **config)
    return to


def doubled(tensor):
    """Twice the values, in FP8. The tiny originals' weights lose nothing by it."""
    return (2 * tensor).to(torch.float8_e4m3fn)


def test_dory_has_attention_and_the_mlp_as_a_layer_each(folders, tmp_path):
    def released(name):
        if not (match := re.fullmatch(r"backbone\.layers\.(\d+)\.(\w+)(.*)", name)):
            return name
        modules = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}
        layer = 2 * int(match[1]) + (match[2] in ("mlp", "lambda_2"))
        return f"backbone.layers.{layer}.{modules.get(match[2], 'mixer')}{match[3]}"

    rename_tensors(folder := shutil.copytree(folders["dory"], tmp_path / "model"), released)
    assert_like_transformers(folder)
    assert (scores(folder) == scores(folders["dory"])).all()


@pytest.mark.parametrize("family", ["deepseek_v32", "minimax_m2"])
def test_block_fp8(family, tmp_path):
    def quantize(name, tensor):
        blocks = [-(-size // 16) for size in tensor.shape]
        return {name: doubled(tensor), f"{name}_scale_inv": torch.full(blocks, 0.5)}

    original, settings = save_original(tmp_path / "a", family), {"weight_block_size": [16, 16]}
    config = {"quantization_config": DEEPSEEK_FP8 | settings}
    copy = quantized_copy(original, tmp_path / "b", r"(_proj|w\d)\.weight", quantize, **config)
    assert abs(scores(copy) - scores(original)).max() < 0.02


@pytest.mark.parametrize("family", ["deepseek_v4"])
def test_deepseek_4s_bare_scales_and_four_bit_experts(family, tmp_path):
    def quantize(name, tensor):
        half = torch.tensor([[126]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
        return {name: doubled(tensor), name.replace("weight", "scale"): half}

    def widen(name, tensor):
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) / 8
        codes = torch.stack([tensor & 15, tensor >> 4 & 15], -1).flatten(1).long()
        return {name: torch.cat([levels, -levels])[codes]}

    original = save_original(tmp_path / "a", family)
    released = quantized_copy(original, tmp_path / "b", r"attn\.w\w+\.weight", quantize)
    plain = quantized_copy(original, tmp_path / "c", r"\.experts\..*weight", widen)
    plain = quantized_copy(
        plain, tmp_path / "d", r"\.scale$", lambda *_: {}, quantization_config=None
    )
    # Four-bit products round their inputs, and that changes a few tokens' choices.
    assert 0 < np.median(abs(scores(released) - scores(plain))) < 0.02


@pytest.mark.parametrize("family", ["inkling2_loop"])
def test_inklings_experts_in_mxfp8(family, tmp_path):
    def quantize(name, tensor):
        halves = torch.full((*tensor.shape[:2], tensor.shape[2] // 32), 126, dtype=torch.uint8)
        return {name: doubled(tensor), f"{name}_scale": halves}

    original = save_original(tmp_path / "a", family)
    copy = quantized_copy(original, tmp_path / "b", r"experts\.w\d+_weight", quantize)
    names = [name for name in load_file(copy / "model.safetensors") if name.endswith("_weight")]
    edit_json(copy / "hf_quant_config.json", model={"parameter_groups": [{"tensors": names}]})
    assert np.median(abs(scores(copy) - scores(original))) < 0.01


@pytest.mark.parametrize("family", ["qwen4_exp"])
def test_the_shards_of_an_fp8_table_share_one_scale(family, tmp_path):
    def quantize(name, tensor):
        return {
            name: doubled(tensor),
            re.sub(r"shard.*", "weight_scale", name): torch.tensor([0.5]),
        }

    original, config = save_original(tmp_path / "a", family), {"quantization_config": DEEPSEEK_FP8}
    copy = quantized_copy(original, tmp_path / "b", r"\.shard_", quantize, **config)
    assert (scores(copy) == scores(original)).all()


def test_an_ngram_table_that_changes_on_disk_gives_no_answer(tmp_path):
    with LLM(save_family(tmp_path, "qwen4_moe")) as llm:
        run(llm, PROMPT, greedy())
        with pytest.raises(ValueError, match="save the model, and load it again"):
            name = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"
            llm.update_weights({name: np.zeros((400, 7), np.float32)})
        edit_tensors(tmp_path, {})
        with pytest.raises(Exception, match="has changed; load the model again"):
            run(llm, PROMPT[::-1], greedy())


def test_ngrams_start_again_after_an_end_token(folders):
    with LLM(folders["qwen4_moe"], kv_cache_dtype="float32", max_num_batched_tokens=3) as llm:
        prompt = [7, 8, 2, 9, 10, 2, 2, 11, 12]
        assert error_against_transformers(folders["qwen4_moe"], llm, prompt, 3) < 1e-4


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen4_moe", "deepseek_v4"])
def test_a_draft_head_in_the_checkpoint_is_no_mistake(folders, family, tmp_path, caplog):
    folder = shutil.copytree(folders[family], tmp_path / "model")
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    name = (
        "mtp.0.norm.weight"
        if family[-1] == "4" or "qwen" in family
        else f"model.layers.{layers}.enorm.weight"
    )
    edit_tensors(folder, {name: np.ones(100, np.float32)})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    with LLM(folder) as llm, LLM(folders[family]) as plain:
        assert answer(run(llm, PROMPT, greedy())) == answer(run(plain, PROMPT, greedy()))
    assert "no place" not in caplog.text


@pytest.mark.parametrize("family", COSTLY)
def test_a_released_size_passes_a_dry_run_with_transformers_count_of_weights(family, tmp_path):
    """transformers' defaults are a released model's sizes, but for the few that are given here."""
    given = {"model_type": CONFIGS[family]["model_type"], "eos_token_id": 2}
    if family.startswith("qwen4"):
        given |= {key: x for key, x in CONFIGS[family].items() if key.startswith("indexer")}
        given["indexer_head_dim"] = 256
    if family == "glm4_moe":
        given["head_dim"] = 128
    config = as_transformers_config(given)
    with torch.device("meta"):
        theirs = auto_class(config).from_config(config)
    config.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    weights = DryWeights(DummyTensors({}), CpuBackend(1), None)
    find_family(Settings(checkpoint.config))(Settings(text_config(checkpoint.config)), weights)
    expected = sum(x.numel() for name, x in theirs.named_parameters() if "visual" not in name)
    counted = sum(np.prod(kind.shape, dtype=np.int64) for kind in weights.ledger.kinds.values())
    assert counted == pytest.approx(expected, rel=2e-4)  # Inkling pads its head; biases are buffers
