"""Finds the text model in a multimodal checkpoint."""

import re
from typing import Any

from .settings import Settings

SECTIONS = ("text_config", "vision_config", "audio_config", "embd_layer")
INHERITED = ("tie_word_embeddings", "quantization_config")  # keys that the text model inherits
OTHER_MODALITIES = re.compile(
    "vision|visual|image|audio|speech|multi_modal|connector|embed_tokens_extend"
)


def is_multimodal(config: dict[str, Any]) -> bool:
    return any(config.get(name) for name in SECTIONS)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("text_config") is None:
        return config
    inherited = {name: config[name] for name in INHERITED if config.get(name) is not None}
    return Settings(config).section("text_config").values | inherited


def is_of_text_model(tensor: str) -> bool:
    return not OTHER_MODALITIES.search(tensor)
