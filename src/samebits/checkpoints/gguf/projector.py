"""A model's `mmproj` file, which holds its image encoder, under transformers' keys and names."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...backends.specs import Array
from ...util import checks
from ..config.settings import Settings
from ..tensors.matrices import StoredMatrix
from .described import Config, Described, keys_under
from .header import read_header
from .types import GgufMatrix

# The fewest and the most tokens of a Qwen image. Files seldom say, so these are the originals'.
QWEN_TOKENS = 64, 16384
PATCHES = "v.patch_embd.weight"  # Qwen's second frame has a tensor of its own, ending in ".1"


class Projector:
    def __init__(self, path: Path) -> None:
        self.path, (metadata, self._tensors) = path, read_header(path)
        self.keys = keys_under(metadata, "clip.vision.", str(path))
        self.type = str(self.keys.get("projector_type", metadata.get("clip.projector_type")))

    def misfit(self, text: Described) -> str | None:
        """Why this encoder cannot serve a text model, if it cannot."""
        if self.type not in KINDS:
            return f"{self.path} has the projector {self.type!r:.50}; supported: {', '.join(KINDS)}"
        if text.architecture not in KINDS[self.type].model_types:
            return f"{self.path} is for another architecture than {text.architecture}"
        if self.keys.get("projection_dim") != text.own.get("embedding_length"):
            return f"{self.path} is for a model of another width than {text.name}"
        return None

    def small_files(self, text: Described, text_config: Config) -> dict[str, Config]:
        """config.json and preprocessor_config.json, for the two files together."""
        keys, kind = self.keys, KINDS[self.type]
        vision = {
            "hidden_size": keys.size("embedding_length"),
            "patch_size": keys.size("patch_size"),
        }
        vision["intermediate_size"] = len(self._matrix(f"v.blk.0.{self._feed_forward[0]}.weight"))
        config = {"model_type": kind.model_types[text.architecture], "vision_config": vision}
        config["text_config"] = dict(text_config)
        images = {name: keys.get(name) for name in ("image_mean", "image_std")}
        kind.describe(keys, text, config, images)
        return {"config.json": config, "preprocessor_config.json": images}

    def tensors(self) -> Iterator[tuple[str, Array | StoredMatrix]]:
        kind = KINDS[self.type]
        modules = kind.modules | dict(zip(self._feed_forward, kind.feed_forward, strict=True))
        for nth, tapped in enumerate(_tapped_layers(self.keys)):
            for part, usual in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")):
                merger = f"{VISUAL}.deepstack_merger_list.{nth}"
                modules[f"v.deepstack.{tapped}.{part}"] = f"{merger}.{usual}"
        for name, info in self._tensors.items():
            if name == f"{PATCHES}.1":
                continue
            match = re.fullmatch(r"(?:v\.blk\.(\d{1,9})\.)?(.*)\.(weight|bias)", name)
            if not match or match[2] not in modules:
                raise ValueError(f"{self.path} has the tensor {name}, which is not implemented")
            layer = f"{kind.layers}.{match[1]}." if match[1] else ""
            usual, matrix = f"{layer}{modules[match[2]]}.{match[3]}", self._matrix(name)
            if name == PATCHES and f"{PATCHES}.1" in self._tensors:
                frames = [
                    x.floats().reshape(info.shape) for x in (matrix, self._matrix(f"{name}.1"))
                ]
                yield usual, np.stack(frames, 2)
            elif name == "mm.input_projection.weight":  # Gemma's is a bare, transposed parameter
                yield usual.replace(".weight", "_weight"), matrix.floats()
            elif name == "mm.soft_emb_norm.weight":
                yield usual, matrix.floats().astype(np.float32) - np.float32(1)
            else:
                yield usual, matrix if len(info.shape) == 2 else matrix.floats().reshape(info.shape)

    @property
    def _feed_forward(self) -> tuple[str, str]:
        """The file's names for the first and the second matrix. Early converters swapped them."""
        inputs = self._matrix("v.blk.0.ffn_up.weight").shape[1]
        is_swapped = inputs != self.keys.size("embedding_length")
        return ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")

    def _matrix(self, name: str) -> GgufMatrix:
        if name not in self._tensors:
            raise ValueError(f"{self.path} lacks the tensor {name}")
        return GgufMatrix(name, self._tensors[name])


def _tapped_layers(keys: Settings) -> list[int]:
    listed = checks.items("is_deepstack_layers", keys.get("is_deepstack_layers", []))
    return [layer for layer, is_tapped in enumerate(listed) if is_tapped]


def _siglip(keys: Settings) -> Config:
    return {
        "image_size": keys.size("image_size"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": keys.size("attention.head_count"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }


def _gemma3(keys: Settings, text: Described, config: Config, images: Config) -> None:
    side, merge = keys.size("image_size"), keys.size("projector.scale_factor", 4)
    config["vision_config"] |= _siglip(keys)
    config["mm_tokens_per_image"] = (side // keys.size("patch_size") // merge) ** 2
    images["size"] = {"height": side, "width": side}


def _idefics3(keys: Settings, text: Described, config: Config, images: Config) -> None:
    side = keys.size("image_size")
    config["scale_factor"] = keys.size("projector.scale_factor")
    config["vision_config"] |= _siglip(keys)
    images["size"] = {"longest_edge": keys.size("preproc_image_size", 4 * side)}
    images["max_image_size"] = {"longest_edge": side}


def _qwen(keys: Settings, text: Described, config: Config, images: Config) -> None:
    patch, merge = keys.size("patch_size"), keys.size("spatial_merge_size", 2)
    config["vision_config"] |= {
        "depth": keys.size("block_count"),
        "num_heads": keys.size("attention.head_count"),
        "spatial_merge_size": merge,
        "deepstack_visual_indexes": _tapped_layers(keys),
        "num_position_embeddings": (keys.size("image_size") // patch) ** 2,
    }
    text_config, sections = config["text_config"], text.own.get("rope.dimension_sections", [])
    text_config["rope_scaling"] = (text_config["rope_scaling"] or {}) | {
        "mrope_section": sections[:3]
    }
    least, most = (tokens * (patch * merge) ** 2 for tokens in QWEN_TOKENS)
    images["size"] = {
        "shortest_edge": keys.size("image_min_pixels", least),
        "longest_edge": keys.size("image_max_pixels", most),
    }


class Kind(NamedTuple):
    model_types: dict[str, str]  # by the text model's architecture
    describe: Callable[[Settings, Described, Any, Config], None]  # completes the two configs
    layers: str
    feed_forward: tuple[str, str]
    modules: dict[str, str]


def _siglip_names(tower: str, others: dict[str, str]) -> tuple[str, tuple[str, str], Config]:
    """The last three fields of a `Kind` whose encoder is SigLIP."""
    modules = {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    }
    return f"{tower}.encoder.layers", ("mlp.fc1", "mlp.fc2"), modules | others


VISUAL = "model.visual"
CONNECTOR = {"mm.model.fc": "model.connector.modality_projection.proj"}
GEMMA_PROJECTOR = {
    f"mm.{x}": f"model.multi_modal_projector.mm_{x}" for x in ("input_projection", "soft_emb_norm")
}
KINDS = {
    "idefics3": Kind(
        {"llama": "idefics3"}, _idefics3, *_siglip_names("model.vision_model", CONNECTOR)
    ),
    "gemma3": Kind(
        {"gemma3": "gemma3"}, _gemma3, *_siglip_names("model.vision_tower", GEMMA_PROJECTOR)
    ),
    "qwen3vl_merger": Kind(
        {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
        | {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe"},
        _qwen,
        f"{VISUAL}.blocks",
        ("mlp.linear_fc1", "mlp.linear_fc2"),
        {
            "v.patch_embd": f"{VISUAL}.patch_embed.proj",
            "v.position_embd": f"{VISUAL}.pos_embed",
            "v.post_ln": f"{VISUAL}.merger.norm",
            "mm.0": f"{VISUAL}.merger.linear_fc1",
            "mm.2": f"{VISUAL}.merger.linear_fc2",
            "ln1": "norm1",
            "ln2": "norm2",
            "attn_qkv": "attn.qkv",
            "attn_out": "attn.proj",
        },
    ),
}
SEEING_ARCHITECTURES = {name for kind in KINDS.values() for name in kind.model_types}
