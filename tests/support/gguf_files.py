"""Tiny checkpoints of each family, the GGUF files that llama.cpp's converter made of them, and ways
to rewrite those. To make the files again:

    PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python -m support.gguf_files [NAME...]
"""

import copy
import json
import lzma
import multiprocessing
import re
import sys
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from .checkpoints import BF16, DATA, TINY, edit_json, edit_tensors, read_tensors, rename_tensors
from .families import BASE, CONFIGS, COSTLY, MROPE, YARN, as_transformers_config, auto_class
from .heads import MTP_FAMILIES, add_mtp
from .images import ID, VISION, save_vision_files
from .low_bit import random_rows
from .pooling import ENCODERS

FOLDER = DATA / "gguf"
DEEPSEEK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
DEEPSEEK_FP8 |= {"scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
# Every product's depth is whole blocks of 32.
SIZES = {"vocab_size": 48, "hidden_size": 32, "head_dim": 16, "intermediate_size": 64}
SIZES |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96, "n_embd": 32}
SIZES |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "shared_intermediate_size": 96}
SIZES |= {"num_experts": 4, "num_local_experts": 4, "global_head_dim": 32, "n_inner": 128}
SIZES |= {"query_pre_attn_scalar": 16, "vocab_size_per_layer_input": 48}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "factor": 8.0}
MSCALED = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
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
NARROW = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16, "n_routed_experts": 8}
KDA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 3}
ORIGINALS |= {
    "hrm_text": CONFIGS["hrm_text"] | {"num_attention_heads": 2, "num_key_value_heads": 2},
    "inkling2_loop": CONFIGS["inkling2_loop"]
    | {"n_routed_experts": 4, "swa_head_dim": 32, "unpadded_vocab_size": 45}
    | {"loop_config": CONFIGS["inkling2_loop"]["loop_config"] | {"gate_rank": 32}},
    "deepseek_v3": CONFIGS["deepseek_v3"] | NARROW | {"q_lora_rank": 32, "rope_scaling": MSCALED},
    "glm4_moe_lite": CONFIGS["glm4_moe_lite"] | NARROW | {"first_k_dense_replace": 1},
    "glm4_moe": CONFIGS["glm4_moe"] | {"n_routed_experts": 8},
    "minimax_m2": CONFIGS["minimax_m2"],
    "deepseek_v32": CONFIGS["deepseek_v32"] | NARROW | {"q_lora_rank": 32},
    "qwen4_exp": CONFIGS["qwen4_exp"]
    | {"hc_lowrank": 32, "ple_embed_dim": 128, "heads_per_ngram": 2}
    | {"rope_parameters": ORIGINALS["qwen3_5"]["rope_parameters"]},
    "nemotron_h": CONFIGS["nemotron_h"]
    | {"mamba_head_dim": 16, "hybrid_override_pattern": "M*-M-"},
    "nemotron_h_moe": CONFIGS["nemotron_h"]
    | {"mamba_head_dim": 16, "hybrid_override_pattern": "M*EME", "n_routed_experts": 8}
    | {"moe_latent_size": 64, "moe_shared_expert_intermediate_size": 96},
    "kimi_linear": CONFIGS["kimi_linear"]
    | {key: x for key, x in NARROW.items() if key != "n_routed_experts"}
    | {"linear_attn_config": CONFIGS["kimi_linear"]["linear_attn_config"] | KDA}
    | {"first_k_dense_replace": 1},
    "glm5_next": CONFIGS["glm5_next"]
    | NARROW
    | {"linear_attn_config": KDA | {"gate_lower_bound": -3.0}, "q_lora_rank": 32}
    | {"mlp_layer_types": ["dense", *["sparse"] * 3], "first_k_dense_replace": 1}
    | {"mla_use_nope": True},
    "deepseek_v4": CONFIGS["deepseek_v4"]
    | {"n_routed_experts": 4, "q_lora_rank": 32, "o_lora_rank": 16, "compress_rate_hca": 128},
}
# Each also has a file NAME-mtp, with a draft head. llama.cpp leaves out DeepSeek 3's and 4's.
WITH_MTP = [x for x in MTP_FAMILIES if x not in ("deepseek_v3", "deepseek_v4", "qwen3_5_moe")]
FUSED = ("qwen2", "qwen3_5_moe")  # converted with --fuse-qkv and --fuse-gate-up-exps


def _coarsen(folder):
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in tensors.items():
        if tensor.dtype.kind == "i":
            continue
        levels = np.random.default_rng(zlib.crc32(key.encode())).integers(-3, 4, tensor.shape)
        is_scale = tensor.ndim == 1 and not key.endswith("bias")
        tensors[key] = (levels / 8 + 0.75 * is_scale).astype(BF16)
    save_file(tensors, folder / "model.safetensors")


def save_original(folder, name):
    """Save a tiny original. Its weights take few values, so that the files compress well."""
    import transformers

    name, has_mtp, _ = name.partition("-mtp")
    config = {key: SIZES.get(key, x) if x else x for key, x in ORIGINALS[name].items()}
    if name.startswith("granite"):
        del config["head_dim"]
    model_config = as_transformers_config(config)
    auto = transformers.AutoModel if name == "bert" else auto_class(model_config)
    auto.from_config(model_config).save_pretrained(folder)
    if has_mtp:
        add_mtp(folder, config)
    _coarsen(folder)
    written = json.loads((folder / "config.json").read_text())
    if name in COSTLY or name == "nemotron_h_moe":
        written = _as_released(name, folder, config, written)
    if name == "nanbeige":
        written |= {"model_type": name, "architectures": ["NanbeigeForCausalLM"], "num_loops": 2}
    if name in ("granite_hybrid", "granite_dense"):  # as its released configs have them
        written["layer_types"] = ORIGINALS[name]["layer_types"]
    if name == "gemma3":
        written["_sliding_window_pattern"] = 6
    (folder / "config.json").write_text(json.dumps(written))
    return folder


def _as_released(name, folder, given, written):
    """Put what transformers saved into the released layout, which alone the converter reads."""
    if name == "glm5_next":
        written["text_config"] |= {key: x for key, x in given.items() if key != "model_type"}
        return written
    if name == "kimi_linear":
        rename_tensors(folder, lambda x: re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", x))
    if name == "inkling2_loop":
        return written | {"loop_config": given["loop_config"] | {"is_varloop": False}}
    if name.startswith("nemotron"):
        left_out = ("layers_block_type", *["num_experts_per_tok"] * (name == "nemotron_h"))
        return {key: x for key, x in (written | given).items() if key not in left_out}
    if name == "qwen4_exp":
        return written | {"layer_types": ["linear_attention", "full_attention"]}
    if name == "deepseek_v4":
        release_deepseek_v4(folder)
        left_out = ("layer_types", "rope_parameters", "mlp_layer_types", "compress_rates")
        written = {key: x for key, x in written.items() if key not in left_out}
        return written | given | {"quantization_config": DEEPSEEK_FP8, "expert_dtype": "fp4"}
    return written | given if name != "hrm_text" else written


def release_deepseek_v4(folder):
    """Give the tensors their released names, and store the experts in four bits."""
    import torch
    from safetensors.torch import load_file, save_file

    renamed = {"model.": "", "embed_tokens": "embed", ".hc_": "_", ".attn.norm": ".attn.kv_norm"}
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for old, new in renamed.items():
            name = name.replace(old, new) if old != ".hc_" or "hc_head" in name else name
        tensors[name] = tensor
        if name.endswith("tid2eid"):
            tensors[name] = (torch.arange(len(tensor))[:, None] + torch.arange(3)) % 4
        elif ".experts." in name:  # the weights are eighths from -3 to 3
            codes = torch.tensor([13, 12, 10, 0, 2, 4, 5], dtype=torch.uint8)[
                (tensor * 8).long() + 3
            ]
            tensors[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            scales = torch.full((len(tensor), tensor.shape[1] // 32), 124, dtype=torch.uint8)
            tensors[name.replace("weight", "scale")] = scales.view(torch.float8_e8m0fnu)
    save_file(tensors, folder / "model.safetensors")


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
        elif key.endswith("layer_multipliers"):
            kinds = gguf.GGUFValueType
            writer.add_key_value(key, value, kinds.ARRAY, kinds.UINT64)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (added or {}).items():
        writer.add_tensor(name, values)
    for tensor in (x for x in reader.tensors if not without(x.name)):
        kind, data = tensor.tensor_type, tensor.data
        is_matrix = kind.name not in ("F32", "I32") and not re.search("conv1d|_ape", tensor.name)
        if is_matrix and (wanted := kind_of(tensor.name)):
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
    if name == "gemma3_vl":  # no file can say otherwise
        text = ORIGINALS["gemma3"] | {"query_pre_attn_scalar": text["head_dim"]}
        text["vocab_size"] = max(ID.values()) + 1
    config = copy.deepcopy(VISION[name] | {"text_config": text})
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    model.save_pretrained(folder)
    _coarsen(folder)
    # The released layouts, which alone the converter reads.
    rename_tensors(folder, lambda x: x.replace("vision_tower.", "vision_tower.vision_model."))
    stacks = {key: x for key, x in read_tensors(folder).items() if ".experts." in key}
    edit_tensors(folder, {key: x.swapaxes(1, 2).copy() for key, x in stacks.items()})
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
    if name != "gemma3_vl":  # the converter cuts that family's embedding to its tokenizer
        (folder / "tokenizer.json").write_bytes((TINY / "ouro" / "tokenizer.json").read_bytes())
    # The converter knows Idefics3's text model by the name that released configs give it.
    family = conversion.get_model_class(
        "VLlama3ForCausalLM" if name == "idefics3" else architecture
    )
    family.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    family.no_mtp = not name.endswith("-mtp")
    options = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), name in FUSED)
    if name == "nemotron_h":  # transformers' defaults would make it one of experts
        options["hparams"] = json.loads((folder / "config.json").read_text())
    family(
        folder, gguf.LlamaFileType.MOSTLY_BF16, folder / "out.gguf", model_name=name, **options
    ).write()
    (FOLDER / f"{name}.gguf.xz").write_bytes(lzma.compress((folder / "out.gguf").read_bytes()))


def _make(name):
    with tempfile.TemporaryDirectory() as temporary:
        if name in VISION:
            _convert_projector(name, save_seeing_original(Path(temporary), name))
        _convert(name, Path(temporary) if name in VISION else save_original(Path(temporary), name))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or (*ORIGINALS, *VISION, *(f"{x}-mtp" for x in WITH_MTP)):
        # One conversion changes the converter's tables for the next, so each gets a process.
        (process := multiprocessing.Process(target=_make, args=(name,))).start()
        process.join()
