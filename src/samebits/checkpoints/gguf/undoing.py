"""Undoes the changes that llama.cpp's converter makes to a layer's tensors.

Tensors keep the file's names here. Rows are only reordered, so quantised values stay as they are.
"""

import re
from typing import Any, TypeAlias

import numpy as np

from ...backends.specs import Array
from ..config.settings import Settings
from ..tensors.matrices import Gathered, StoredMatrix

Layer: TypeAlias = dict[str, Any]  # matrices by name, or arrays for the small tensors

INTERLEAVED_ROPE = ("llama", "mixtral", "smollm3", "nanbeige", "granitemoehybrid")
NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_next", "qwen3_5", "qwen4")  # model types' starts
NORM = re.compile(r"norm(_\w+)?\.weight$")


def undo(layer: Layer, config: Settings) -> None:
    """Undo the converter's changes to one layer.

    The tensors outside all layers count as a layer too.
    """
    kind, has_delta_rule = config.get("model_type"), bool(config.get("linear_num_value_heads"))
    if kind not in ("phi3", "gpt2") and not (has_delta_rule and "ssm_a" in layer):
        _split_qkv(layer, is_gated=has_delta_rule)
    if "attn_k_b.weight" in layer:  # some files hold both forms
        layer.pop("attn_kv_b.weight", None)
    _split_experts(layer, config)
    if kind in INTERLEAVED_ROPE:
        _order_for_rope(layer, config)
    if kind.startswith(NORMS_PLUS_ONE):
        for name in layer:
            if NORM.search(name) and name != "ssm_norm.weight":
                layer[name] = layer[name].astype(np.float32) - np.float32(1)
    if kind == "qwen4_exp_text":
        _undo_qwen4(layer, config)
    if kind == "qwen3_next" and "attn_gate.weight" in layer:
        _join_by_key_head(layer, config)
    elif kind.startswith(("qwen3_5", "qwen4")) and "ssm_a" in layer:
        _group_value_heads(layer, config)
    elif kind == "inkling2_loop_text" and "attn_rel_bias.weight" in layer:
        _undo_inkling(layer, config)
    elif kind == "granitemoehybrid":
        for suffix in ("", "_shexp"):
            _join_halves(layer, suffix)
    elif kind == "gpt_oss" and "ffn_gate_exps.weight" in layer:
        _join_halves(layer, "_exps", config.size("num_local_experts"))
        biases = [layer.pop(f"ffn_{half}_exps.bias") for half in ("gate", "up")]
        layer["ffn_gate_up_exps.bias"] = np.stack(biases, -1)


def _undo_qwen4(layer: Layer, config: Settings) -> None:
    for place in ("hc_attn", "hc_ffn"):
        sizes = {f"{place}_down": "hc_lowrank", f"{place}_inject": "hc_count"}
        _split(layer, f"{place}_down_inject", **{x: config.size(key) for x, key in sizes.items()})
    if "indexer.q_proj.weight" in layer:
        parts = [layer.pop(f"indexer.{x}_proj.weight") for x in "qk"]
        layer["indexer.qk_proj.weight"] = Gathered(parts)


def _undo_inkling(layer: Layer, config: Settings) -> None:
    _join_halves(layer, "_exps", config.size("num_local_experts"))
    layer["attn_rel_bias.weight"] = layer["attn_rel_bias.weight"].floats().T.copy()
    for module in ("attn_k_conv", "attn_v_conv"):
        if f"{module}_proj.weight" in layer:
            layer[f"{module}_static.weight"] = layer.pop(f"{module}.weight").T[::-1].copy()


def _split(layer: Layer, whole: str, **parts: int) -> None:
    for suffix in (".weight", ".bias"):
        if (tensor := layer.pop(whole + suffix, None)) is not None:
            for (name, size), stop in zip(parts.items(), np.cumsum([*parts.values()]), strict=True):
                layer[name + suffix] = tensor[stop - size : stop]


def _split_qkv(layer: Layer, is_gated: bool) -> None:
    if "attn_qkv.weight" in layer:
        q = layer["attn_output.weight"].shape[1] * (2 if is_gated else 1)
        kv = (len(layer["attn_qkv.weight"]) - q) // 2
        _split(layer, "attn_qkv", attn_q=q, attn_k=kv, attn_v=kv)


def _split_experts(layer: Layer, config: Settings) -> None:
    if both := layer.pop("ffn_gate_up_exps.weight", None):
        rows = np.arange(len(both)).reshape(config.size("num_local_experts"), 2, -1)
        for nth, half in enumerate(("gate", "up")):
            layer[f"ffn_{half}_exps.weight"] = both[rows[:, nth].ravel()]


def _join_halves(layer: Layer, suffix: str, experts: int = 1) -> None:
    if f"ffn_gate{suffix}.weight" in layer:
        halves = [layer.pop(f"ffn_{half}{suffix}.weight") for half in ("gate", "up")]
        rows = _transposed(sum(map(len, halves)), 2, experts)
        layer[f"ffn_gate_up{suffix}.weight"] = Gathered(halves, rows)


def _order_for_rope(layer: Layer, config: Settings) -> None:
    """Reorder query and key rows. llama.cpp rotates neighbouring dimensions, and transformers a
    head's two halves.
    """
    heads = config.size("num_attention_heads")
    counts = {"attn_q": heads, "attn_k": config.size("num_key_value_heads", heads)}
    for name, tensor in layer.items():
        if count := counts.get(name.partition(".")[0]):
            layer[name] = tensor[
                np.arange(len(tensor)).reshape(count, -1, 2).swapaxes(1, 2).ravel()
            ]


def _join_by_key_head(layer: Layer, config: Settings) -> None:
    parts: list[StoredMatrix] = [layer.pop("attn_qkv.weight"), layer.pop("attn_gate.weight")]
    heads, values = config.size("linear_num_key_heads"), len(parts[1])
    keys = heads * config.size("linear_key_head_dim")
    each = np.split(np.arange(sum(map(len, parts))), np.cumsum([keys, keys, values]))
    layer["ssm_in.weight"] = Gathered(
        parts, np.hstack([x.reshape(heads, -1) for x in each]).ravel()
    )


def _group_value_heads(layer: Layer, config: Settings) -> None:
    """Group the value heads by key head. The file interleaves them."""
    heads, key_heads = config.size("linear_num_value_heads"), config.size("linear_num_key_heads")
    values, sharers = heads * config.size("linear_value_head_dim"), heads // key_heads
    keys = 2 * key_heads * config.size("linear_key_head_dim")
    _split(layer, "attn_qkv_gate", attn_qkv=keys + values, attn_gate=values)
    _split(layer, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    if len(layer["attn_qkv.weight"]) != keys + values:
        raise ValueError(f"attn_qkv should have {keys + values} rows")
    if sharers == 1:
        return
    of_values, of_heads = (_transposed(count, sharers, key_heads) for count in (values, heads))
    orders: dict[str, Any] = {"attn_gate.weight": of_values}
    orders |= dict.fromkeys(
        ("attn_qkv.weight", "ssm_conv1d.weight"), np.r_[:keys, keys + of_values]
    )
    orders |= dict.fromkeys(
        ("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"), of_heads
    )
    for name, order in orders.items():
        layer[name] = layer[name][order]
    layer["ssm_out.weight"].input_order = np.argsort(of_values)


def _transposed(count: int, outer: int, inner: int) -> Array:
    """The row order that turns [outer, inner, ...] into [inner, outer, ...]."""
    return np.arange(count).reshape(outer, inner, -1).swapaxes(0, 1).ravel()
