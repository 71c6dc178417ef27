"""Moves the tensors that llama.cpp's converter keeps in another layer than the original does."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...backends.specs import Array
from ..config.settings import Settings
from ..tensors.matrices import StoredMatrix

ByName: TypeAlias = dict[str, Any]  # matrices, or arrays for the small tensors


class Integers(StoredMatrix):
    """A list from the metadata, as a tensor."""

    def __init__(self, values: list[int]) -> None:
        self._values = np.array([values], np.int64)
        self.shape, self.dtype = (1, len(values)), self._values.dtype

    def take(self, rows: Array) -> Array:
        return self._values[rows]


def _hrm(tensors: ByName, config: Settings) -> None:
    """Part the two stacks. The file has the fast stack's layers first."""
    for name in list(tensors):
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
            is_slow, index = divmod(int(match[1]), config.size("num_layers_per_stack"))
            tensors[f"model.{'LH'[is_slow]}_module.layers.{index}.{match[2]}"] = tensors.pop(name)


def _inkling(tensors: ByName, config: Settings) -> None:
    messages = []  # each looped layer's queries: for the query, the key, the value and the MLP
    for index in range(config.size("num_hidden_layers")):
        layer = f"model.layers.{index}"
        tensors[f"model.attn_res.mlp_queries.{index}"] = tensors.pop(f"{layer}.ffn_res_query")
        if index:
            queries = tensors.pop(f"{layer}.attn_res_query")
            tensors[f"model.attn_res.attn_queries.{index - 1}"] = queries
        if f"{layer}.loop_msg_query" in tensors:
            messages.append(tensors.pop(f"{layer}.loop_msg_query").floats())
    for name, rows in (("queries", [0, 3]), ("kv_queries", [1, 2])):
        tensors[f"model.middle_cycle_cross_pass_{name}"] = np.vstack([x[rows] for x in messages])


def _qwen4(tensors: ByName, config: Settings) -> None:
    for number in config.sizes("ple_layer_ids"):  # a file can describe only one such layer
        module = f"model.layers.{number - 1}.ple.ple_embedding"
        tensors[f"{module}.ngram_embedding.weight"] = tensors.pop("ngram_embedding.weight")
        for name, values in config.section("ngram_hashing").values.items():
            tensors[f"{module}.{name}"] = Integers(values)


MOVES: dict[str, Callable[[ByName, Settings], None]] = {  # by model_type
    "hrm_text": _hrm,
    "inkling2_loop_text": _inkling,
    "qwen4_exp_text": _qwen4,
}
