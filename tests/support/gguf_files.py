"""Tiny checkpoints of each family, the GGUF files that llama.cpp's converter made of them, and ways
to rewrite those. To make the files again:

    PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python -m support.gguf_files [NAME...]
"""

import copy
import json
import lzma
import sys
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from .checkpoints import BF16, DATA, TINY, edit_json
from .families import BASE, CONFIGS, MROPE, YARN
from .images import VISION, save_vision_files
from .low_bit import random_rows
from .pooling import ENCODERS

FOLDER = DATA / "gguf"
# Every product's depth is whole blocks of 32.
SIZES = {"vocab_size": 48, "hidden_size": 32, "head_dim": 16, "intermediate_size": 64}
SIZES |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96, "n_embd": 32}
SIZES |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "shared_intermediate_size": 96}
SIZES |= {"num_experts": 4, "num_local_experts": 4, "global_head_dim": 32, "n_inner": 128}
SIZES |= {"query_pre_attn_scalar": 16, "vocab_size_per_layer_input": 48}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "factor": 8.0}
LONG = {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [1.5, 3, 9]}
LLAMA, GRANITE = BASE | {"model_type": "llama"}, CONFIGS["granite_hybrid"] | {"mamba_d_head": 16}
ORIGINALS = {
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_scaling": YARN},
    "llama3": LLAMA | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    "qwen2": BASE | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": BASE | {"model_type": "qwen3"},
    **{
        name: CONFIGS[name]
        for name in ("mixtral", "smollm3", "olmo2", "olmo3", "gpt_oss", "lfm2_moe")
    },
    **{name: CONFIGS[name] for name in ("qwen3_5_moe", "gemma2")},
    **{name: CONFIGS[name] | {"mlp_only_layers": []} for name in ("qwen3_moe", "qwen3_next")},
    "qwen3_5": CONFIGS["qwen3_5"] | {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1]}},
    "gemma3": CONFIGS["gemma3"] | {"num_hidden_layers": 6, "sliding_window_pattern": 6},
    "gemma4": CONFIGS["gemma4"] | {"hidden_size_per_layer_input": 32},
    "gemma4_experts": CONFIGS["gemma4_experts"],
    "phi3": CONFIGS["phi3"] | {"rope_scaling": LONG},
    "gpt2": CONFIGS["gpt2"] | {"n_ctx": 512},
    "granite_hybrid": GRANITE,
    "granite_dense": GRANITE
    | {
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "layer_types": ["attention"] * 3,
        "position_embedding_type": "rope",
    },
    "granite_moe": BASE
    | {
        "model_type": "granitemoe",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.25,
    },
    "lfm2": CONFIGS["lfm2"] | {"block_multiple_of": 32},
    "bert": ENCODERS["bert"],
    "nanbeige": LLAMA,
}
# No file can say otherwise than the released models do.
ORIGINALS["gpt_oss"] = ORIGINALS["gpt_oss"] | {"swiglu_limit": 7.0}
ORIGINALS["lfm2_moe"] = ORIGINALS["lfm2_moe"] | {"routed_scaling_factor": 1.0, "rms_norm_eps": 1e-3}
ORIGINALS["qwen3_moe"] = ORIGINALS["qwen3_moe"] | {"norm_topk_prob": True}
FUSED = ("qwen2", "qwen3_5_moe")  # converted with --fuse-qkv and --fuse-gate-up-exps


def _coarsen(folder):
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in tensors.items():
        levels = np.random.default_rng(zlib.crc32(key.encode())).integers(-3, 4, tensor.shape)
        is_scale = tensor.ndim == 1 and not key.endswith("bias")
        tensors[key] = (levels / 8 + 0.75 * is_scale).astype(BF16)
    save_file(tensors, folder / "model.safetensors")


def save_original(folder, name):
    """Save a tiny original. Its weights take few values, so that the files compress well."""
    import transformers

    config = {key: SIZES.get(key, x) if x else x for key, x in ORIGINALS[name].items()}
    if name.startswith("granite"):
        del config["head_dim"]
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    auto = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    _coarsen(folder)
    written = json.loads((folder / "config.json").read_text())
    if name == "nanbeige":
        written |= {"model_type": name, "architectures": ["NanbeigeForCausalLM"], "num_loops": 2}
    if name in ("granite_hybrid", "granite_dense"):  # as its released configs have them
        written["layer_types"] = ORIGINALS[name]["layer_types"]
    if name == "gemma3":
        written["_sliding_window_pattern"] = 6
    (folder / "config.json").write_text(json.dumps(written))
    return folder


def converted(name, folder):
    path = folder / f"{name}.gguf"
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.gguf.xz").read_bytes()))
    return path


def rewrite(
    source,
    target,
    kind_of=lambda name: None,
    metadata=None,
    without=lambda name: False,
    added=None,
    **options,
):
    """Rewrite a file with the gguf package alone.

    `kind_of` gives a matrix's new type, or None to keep its type.
    """
    reader = gguf.GGUFReader(source)
    given = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    given |= metadata or {}
    writer = gguf.GGUFWriter(target, given.pop("general.architecture"), **options)
    for key, value in given.items():
        if isinstance(value, bytes):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (added or {}).items():
        writer.add_tensor(name, values)
    for tensor in (x for x in reader.tensors if not without(x.name)):
        kind, data = tensor.tensor_type, tensor.data
        if kind.name != "F32" and (wanted := kind_of(tensor.name)):
            values, kind = gguf.dequantize(data, kind), gguf.GGMLQuantizationType[wanted]
            if wanted == "IQ4_NL":  # the package cannot round to it, so the weights are new ones
                data = random_rows(wanted, values[..., 0].size, values.shape[-1], (0.2, 0.5))
                data = data.reshape(*values.shape[:-1], -1)
            else:
                data = gguf.quantize(values, kind)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def save_seeing_original(folder, name):
    """Save a tiny original that takes images."""
    import transformers

    text = ORIGINALS["qwen3_5"] if name == "qwen3_5_vl" else VISION[name]["text_config"]
    config = copy.deepcopy(VISION[name] | {"text_config": text})
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    model.save_pretrained(folder)
    _coarsen(folder)
    edit_json(
        save_vision_files(folder, name) / "preprocessor_config.json",
        image_mean=[0.5] * 3,
        image_std=[0.25] * 3,
    )
    return folder


def _convert_projector(name, folder):
    import conversion

    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    family, path = conversion.get_model_class(architecture, mmproj=True), folder / "mmproj.gguf"
    family(folder, gguf.LlamaFileType.MOSTLY_BF16, path, model_name=name).write()
    (FOLDER / f"mmproj-{name}.gguf.xz").write_bytes(lzma.compress(path.read_bytes()))


def _convert(name, folder):
    import conversion

    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    (folder / "tokenizer.json").write_bytes((TINY / "ouro" / "tokenizer.json").read_bytes())
    # The converter knows Idefics3's text model by the name that released configs give it.
    family = conversion.get_model_class(
        "VLlama3ForCausalLM" if name == "idefics3" else architecture
    )
    family.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    family.no_mtp = True
    fusing = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), name in FUSED)
    family(
        folder, gguf.LlamaFileType.MOSTLY_BF16, folder / "out.gguf", model_name=name, **fusing
    ).write()
    (FOLDER / f"{name}.gguf.xz").write_bytes(lzma.compress((folder / "out.gguf").read_bytes()))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or (*ORIGINALS, *VISION):
        with tempfile.TemporaryDirectory() as temporary:
            if name in VISION:
                _convert_projector(name, save_seeing_original(Path(temporary), name))
            _convert(
                name, Path(temporary) if name in VISION else save_original(Path(temporary), name)
            )
