"""A tokenizer from Kimi's `tiktoken.model`. Each line has a token in base64, and its rank."""

import base64
import json
from typing import Any

import tokenizers

from ..checkpoints.files import SmallFiles
from ..checkpoints.gguf.tokenizer import PRE_TOKENIZERS, byte_level, merges_by_score
from .byte_level import BYTE_OF

FILE = "tiktoken.model"
RESERVED = 256  # the special tokens that follow the ranked ones


def read_tiktoken(files: SmallFiles, config: dict[str, Any]) -> Any:
    characters = {byte: character for character, byte in BYTE_OF.items()}
    lines = (line.split() for line in files.text(FILE).splitlines() if line)
    ids = {base64.b64decode(x).decode("latin-1").translate(characters): int(n) for x, n in lines}
    merges = merges_by_score({token: -rank for token, rank in ids.items()}, ids)
    parts = byte_level(PRE_TOKENIZERS["kimi-k2"], ids, merges)
    library = tokenizers.Tokenizer.from_str(json.dumps(parts))
    listed = config.get("added_tokens_decoder", {})
    library.add_special_tokens(
        [
            listed.get(str(i), {}).get("content", f"<|reserved_token_{i}|>")
            for i in range(len(ids), len(ids) + RESERVED)
        ]
    )
    return library
