"""Tiny GPTQ and AWQ checkpoints, packed by AutoGPTQ 0.7.1 and AutoAWQ 0.2.9, with a digest of what
those make of each module. To make them again, with both unpacked but not installed:

    PYTHONPATH=tests python -m support.packers AUTOGPTQ_FOLDER AUTOAWQ_FOLDER
"""

import hashlib
import importlib
import json
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from .checkpoints import DATA, edit_json, write_model

FOLDER = DATA / "quantized"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 1}
GPTQ_BITS = {"q": 4, "k": 4, "v": 4, "o": 8, "gate": 3, "up": 3, "down": 2}
GROUP = 32
SETTINGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
}


def digest(values):
    return hashlib.sha256((np.ascontiguousarray(values, np.float32) + 0).tobytes()).hexdigest()[:16]


def write_packed(folder, method, **changes):
    write_model(folder, **SIZES)
    packed = load_file(FOLDER / f"{method}.safetensors")
    tensors = load_file(folder / "model.safetensors")
    kept = {name: x for name, x in tensors.items() if "_proj" not in name}
    save_file(kept | packed, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=SETTINGS[method] | changes)
    return folder


def _on_a_grid(weight, bits):
    """Quantise a weight in the groups of an activation order, shared by modules of one input."""
    order = np.random.default_rng(weight.shape[1]).permutation(weight.shape[1])
    groups = torch.from_numpy(order // GROUP).int()
    random, shape = torch.Generator().manual_seed(len(weight)), (len(weight), len(groups) // GROUP)
    scales = (torch.rand(shape, generator=random) + 0.5).half() / 2**bits
    zeros = 2 ** (bits - 1) + torch.randint(-1, 2, shape, generator=random)
    codes = (weight.float() * 2**bits + 2 ** (bits - 1)).round().clamp(0, 2**bits - 1)
    return groups, scales, zeros, codes


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def _gptq(weight, bits):
    layers = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    groups, scales, zeros, codes = _on_a_grid(weight, bits)
    layer = layers.QuantLinear(bits, GROUP, *weight.shape[::-1], True)
    values = scales.float()[:, groups] * (codes - zeros[:, groups])
    layer.pack(_linear(values), scales.float(), zeros.float(), groups)
    widened = layer(torch.eye(weight.shape[1])).T
    return layer.half().state_dict(), widened


def _awq(weight, bits):
    layers = importlib.import_module("awq.modules.linear.gemm")
    _, scales, zeros, codes = _on_a_grid(weight, 4)
    values = scales.float().repeat_interleave(GROUP, 1) * (
        codes - zeros.repeat_interleave(GROUP, 1)
    )
    layer = layers.WQLinear_GEMM.from_linear(
        _linear(values), 4, GROUP, False, scales.T.float(), zeros.T
    )
    widened = layers.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T
    return layer.state_dict(), widened


if __name__ == "__main__":
    for name, root in zip(("auto_gptq", "awq"), sys.argv[1:], strict=True):
        for package in (name, f"{name}.nn_modules", f"{name}.modules.linear"):
            sys.modules[package] = types.ModuleType(package)  # theirs import all of their models
            sys.modules[package].__path__ = [str(Path(root, *package.split(".")))]
    with tempfile.TemporaryDirectory() as folder:
        weights = load_file(write_model(Path(folder), **SIZES) / "model.safetensors")
    FOLDER.mkdir(exist_ok=True)
    for method, pack in {"gptq": _gptq, "awq": _awq}.items():
        tensors, digests = {}, {}
        for name in (name for name in weights if "_proj" in name):
            parts, widened = pack(
                weights[name], GPTQ_BITS[name.split(".")[-2].removesuffix("_proj")]
            )
            tensors |= {name.replace("weight", x): part.contiguous() for x, part in parts.items()}
            digests[name] = digest(widened)
        save_file(tensors, FOLDER / f"{method}.safetensors")
        (FOLDER / f"{method}.json").write_text(json.dumps(digests, indent=1) + "\n")
