"""Quantised safetensors, against what each format's own package makes of them."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import edit_json, write_model
from support.driving import answer, chosen_logprobs, greedy, random_tokens, run
from support.gguf_files import save_original
from support.marks import full_except
from support.ops import Bench, Span
from support.packers import FOLDER, GPTQ_BITS, SIZES, digest, write_packed

from samebits import LLM
from samebits.backends.cpu.kernels.products import columns
from samebits.checkpoints.opening import open_checkpoint

PROMPT, SCORED = [token % 48 for token in random_tokens(40)], greedy(4, prompt_logprobs=0)


def kernel_weights(llm):
    """Each quantised tensor, as the kernels read it."""
    weights, found = llm.engine.parts.weights, {}
    for binding, matrix in weights.ledger.matrices:
        if binding.spec.stored:
            places = [Span(columns(binding.spec))]
            rows = Bench(weights.backend).run(
                lambda ops, _, x=matrix: ops.embed(x), np.zeros((1, 1)), spans=places
            )
            if (order := binding.spec.input_order) is not None:
                rows = rows[:, np.argsort(order)]
            found |= {source.name: rows[own] for source, own in binding.places()}
    return found


def assert_runs_as(folder, weights, error):
    """Check that a folder runs as a float checkpoint of the same values does, and with the same
    bits in any schedule.
    """
    plain = shutil.copytree(folder, folder.with_name("plain"))
    stored, modules = (
        load_file(folder / "model.safetensors"),
        tuple(x.removesuffix("weight") for x in weights),
    )
    kept = {
        name: x
        for name, x in stored.items()
        if not name.startswith(modules) or name.endswith("_bias")
    }
    save_file(
        kept | {name: torch.as_tensor(x).contiguous() for name, x in weights.items()},
        plain / "model.safetensors",
    )
    edit_json(plain / "config.json", quantization_config=None)
    found, expected = (run(LLM(x), PROMPT, SCORED) for x in (folder, plain))
    scores = [np.array(chosen_logprobs(x.prompt_logprobs, PROMPT)) for x in (found, expected)]
    assert abs(scores[0] - scores[1]).mean() <= error
    assert answer(found) == answer(
        run(LLM(folder, max_num_batched_tokens=3, threads=3), PROMPT, SCORED)
    )


@pytest.mark.parametrize("method", full_except(["gptq", "awq"], "awq"))
def test_gptq_and_awq(method, tmp_path, caplog):
    folder = write_packed(tmp_path / "model", method)
    weights = kernel_weights(LLM(folder, quantization=method, dtype="float16"))
    digests = {name: digest(values) for name, values in weights.items()}
    assert digests == json.loads((FOLDER / f"{method}.json").read_text())
    assert "widened" not in caplog.text and "has no place" not in caplog.text
    assert_runs_as(folder, weights, 0.05)


def test_the_second_version_of_gptq_has_its_zeros_as_they_are(tmp_path):
    first = kernel_weights(LLM(write_packed(tmp_path / "1", "gptq")))
    second = kernel_weights(LLM(write_packed(tmp_path / "2", "gptq", checkpoint_format="gptq_v2")))
    module = "model.layers.0.self_attn.q_proj."
    stored = load_file(tmp_path / "1" / "model.safetensors")
    scales = stored[f"{module}scales"][stored[f"{module}g_idx"]].T.float().numpy()
    assert (second[f"{module}weight"] == first[f"{module}weight"] + scales).all()


# What GPTQModel 2 to 6 subtracts from the words of the second version's zeros, by their bits.
SUBTRACTED = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}


def test_zeros_that_gptqmodel_lowered_word_by_word(tmp_path):
    """Random zeros include 0, which borrows from its neighbour."""
    second = write_packed(tmp_path / "2", "gptq", checkpoint_format="gptq_v2")
    first = write_packed(tmp_path / "1", "gptq", meta={"quantizer": ["gptqmodel:2.2.0"]})
    tensors, lowered, random = load_file(second / "model.safetensors"), {}, np.random.default_rng(0)
    for name in (x for x in tensors if x.endswith("qzeros")):
        words = random.integers(0, 2**32, tensors[name].shape, np.uint32)
        constants = np.uint32(SUBTRACTED[GPTQ_BITS[name.split(".")[-2].removesuffix("_proj")]])
        tensors[name] = torch.from_numpy(words.view(np.int32))
        lowered[name] = torch.from_numpy(
            (words - np.resize(constants, words.shape[1])).view(np.int32)
        )
    save_file(tensors, second / "model.safetensors")
    save_file(tensors | lowered, first / "model.safetensors")
    found, expected = (kernel_weights(LLM(folder)) for folder in (first, second))
    assert len(expected) == 7 and all((found[name] == x).all() for name, x in expected.items())


def test_stacked_modules_in_different_orders_are_widened(tmp_path, caplog):
    folder, name = write_packed(tmp_path, "gptq"), "model.layers.0.self_attn.k_proj.g_idx"
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors[name].flip(0)}, folder / "model.safetensors")
    assert len(kernel_weights(LLM(folder))) == 4 and "so 1 matrices are widened" in caplog.text


INTEGERS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
FLOATS = {"type": "float", "num_bits": 8}
SCHEMES = {
    "4 bits": INTEGERS,
    "4 bits with zeros": INTEGERS | {"symmetric": False},
    "3 bits": INTEGERS | {"num_bits": 3},
    "8 bits": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "8 bits, unpacked": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "FP8 by tensor": FLOATS | {"strategy": "tensor"},
    "FP8 by channel": FLOATS | {"strategy": "channel"},
    "FP8 by block": FLOATS | {"strategy": "block", "block_structure": [16, 32]},
}


@pytest.mark.parametrize("name", full_except(SCHEMES, "4 bits"))
def test_compressed_tensors(name, tmp_path, caplog):
    from compressed_tensors import ModelCompressor, quantization
    from transformers import AutoModelForCausalLM

    folder = write_model(tmp_path / "model", **SIZES)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    scheme = {"targets": ["Linear"], "weights": SCHEMES[name]}
    if name.startswith("FP8") or "unpacked" in name:
        scheme["input_activations"] = SCHEMES[name] | {
            "strategy": "token",
            "block_structure": None,
            "dynamic": True,
        }
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {name: x for name, x in model.named_modules() if hasattr(x, "weight_scale")}
    torch.manual_seed(0)
    for module in modules.values():
        module.weight_scale.data.uniform_(0.5, 1).div_(2 ** SCHEMES[name]["num_bits"])
        if "zeros" in name:
            module.weight_zero_point.data.random_(-2, 3)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {key: x.contiguous() for key, x in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    for module in modules.values():  # or it would round the products
        module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)

    weights = kernel_weights(LLM(folder))
    assert len(weights) == len(modules) == 7 and "has no place" not in caplog.text
    assert all(
        (weights[f"{key}.weight"] == x.weight.detach().numpy()).all() for key, x in modules.items()
    )
    assert_runs_as(folder, weights, 0 if name.startswith("FP8") else 0.05)


def write_microscaled(folder, preset):
    """Quantise a Llama with compressed-tensors. Returns the weights as it decodes them."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(write_model(folder, **SIZES), dtype=torch.float32)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {name: x for name, x in model.named_modules() if hasattr(x, "weight_scale")}
    for module in modules.values():
        groups, whole = module.weight.data.unflatten(1, (-1, scheme.weights.group_size)), None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = whole = generate_gparam(groups.min(), groups.max())
        module.weight_scale.data = calculate_qparams(
            groups.amin(2), groups.amax(2), scheme.weights, whole
        )[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {key: x.contiguous() for key, x in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": x.weight.detach().float().numpy() for name, x in modules.items()}


@pytest.mark.full
@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16", "MXFP8A16"])
def test_microscaled_floats_of_compressed_tensors(preset, tmp_path, caplog):
    expected = write_microscaled(folder := tmp_path / "model", preset)
    weights = kernel_weights(llm := LLM(folder))
    assert len(weights) == 7 and "widened" not in caplog.text
    # The package decodes into bfloat16.
    assert all(np.allclose(weights[name], x, rtol=2**-7, atol=0) for name, x in expected.items())
    matrices = [
        matrix
        for binding, matrix in llm.engine.parts.weights.ledger.matrices
        if binding.spec.stored
    ]
    assert {x.spec.stored.bits for x in matrices} == {int(preset[4])}
    assert_runs_as(folder, weights, 0.05)


@pytest.mark.full
@pytest.mark.parametrize("declared_in", ["config.json", "hf_quant_config.json"])
def test_nvfp4_of_modelopt_multiplies_where_compressed_tensors_divides(declared_in, tmp_path):
    write_microscaled(tmp_path, "NVFP4A16")
    expected, tensors = kernel_weights(LLM(tmp_path)), {}
    for name, x in load_file(tmp_path / "model.safetensors").items():
        if name.endswith("weight_global_scale"):
            tensors[name.replace("weight_global", "input")] = torch.ones(())
            name, x = name.replace("global_scale", "scale_2"), 1 / x[0]
        tensors[name.removesuffix("_packed")] = x
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_algo": "NVFP4", "group_size": 16}
    if declared_in == "config.json":
        edit_json(
            tmp_path / declared_in, quantization_config=settings | {"quant_method": "modelopt"}
        )
    else:
        edit_json(tmp_path / "config.json", drop=["quantization_config"])
        edit_json(tmp_path / declared_in, quantization=settings)
    found = kernel_weights(LLM(tmp_path, quantization="modelopt_fp4"))
    assert len(found) == 7 and all((found[name] == x).all() for name, x in expected.items())


@pytest.mark.parametrize("bits", [4, 8])
def test_the_stacked_experts_of_inkling(bits, tmp_path):
    from transformers.core_model_loading import Inkling2LoopDequantizeExperts

    torch.manual_seed(0)
    if bits == 4:
        parts = {"": torch.randint(256, (3, 6, 32), dtype=torch.uint8)}
        parts["_scale"] = (torch.rand(3, 6, 4) * 9).to(torch.float8_e4m3fn)
        parts |= {"_amax": torch.rand(3) + 1, "_outer_scale_denominator": torch.tensor([2688.0])}
    else:
        parts = {"": torch.randn(3, 6, 64).to(torch.float8_e4m3fn)}
        parts["_scale"] = torch.randint(118, 130, (3, 6, 2), dtype=torch.uint8)
    name = "model.layers.0.mlp.experts.w13_weight"
    save_file({name + part: x for part, x in parts.items()}, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json")
    edit_json(tmp_path / "hf_quant_config.json", model={"parameter_groups": [{"tensors": [name]}]})
    tensors = open_checkpoint(tmp_path).tensors()
    patterns = ["", "_scale", "_amax", "_outer_scale_denominator"]
    in_float32 = SimpleNamespace(get_parameter=lambda name: torch.zeros(1))
    expected = Inkling2LoopDequantizeExperts().convert(parts, patterns, ["x"], in_float32)["x"]
    assert tensors.names() == {name} and tensors.matrix(name).format.bits == bits
    gates_first = torch.cat([expected[:, 0::2], expected[:, 1::2]], 1).flatten(0, 1)
    assert np.allclose(tensors.matrix(name).floats(), gates_first, rtol=2e-7, atol=0)


@pytest.mark.full
def test_fp8_by_blocks_as_transformers_writes_it(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 64],
    }
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**settings, scale_fmt="float"))
    folder = write_model(tmp_path / "model", **SIZES)
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if "_proj" in name]:
        tensors |= Fp8Quantize(quantizer)._quantize_one(name, tensors[name])
        pair = tensors[name], tensors[f"{name}_scale_inv"]
        expected[name] = Fp8Dequantize(quantizer)._dequantize_one(*pair, torch.float32).numpy()
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    weights = kernel_weights(LLM(folder))
    assert all((weights[name] == values).all() for name, values in expected.items())
    assert_runs_as(folder, weights, 0)


@pytest.mark.full
def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = save_original(tmp_path / "model", "gpt_oss")
    tensors, expected = load_file(folder / "model.safetensors"), {}
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    weights, experts = kernel_weights(LLM(folder)), "model.layers.1.mlp.experts."
    up = expected[f"{experts}gate_up_proj"][2].T.numpy()
    assert (weights[f"{experts}2.gate_up_proj.weight"] == np.vstack([up[::2], up[1::2]])).all()
    assert (
        weights[f"{experts}3.down_proj.weight"] == expected[f"{experts}down_proj"][3].T.numpy()
    ).all()
    assert_runs_as(folder, expected, 0.05)


@pytest.mark.parametrize(
    ("method", "changes", "cause"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method .* these are: gptq"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("awq", {"version": "gemv"}, "version"),
        (
            "awq",
            {
                "quant_method": "compressed-tensors",
                "version": "1",
                "format": "mxfp6-pack-quantized",
            },
            "mxfp6",
        ),
        ("awq", {"quant_method": "gptq"}, "_proj are not as gptq stores them"),
        ("gptq", {"transform_config": {"R1": {}}}, "transform_config"),
    ],
)
def test_what_is_not_implemented_is_named(method, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        LLM(write_packed(tmp_path, method, **changes))


def test_a_missing_part_is_named(tmp_path):
    tensors = load_file(write_packed(tmp_path, "gptq") / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.qzeros"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(
        ValueError, match=r"lacks the tensor model\.layers\.0\.mlp\.up_proj\.qzeros"
    ):
        LLM(tmp_path)
