"""A checkpoint's tokenizer, with the exact bytes of each token."""

import json
import os
import re
from typing import Any

from ..checkpoints.files import SmallFiles
from ..util import checks
from .byte_level import BYTE_OF
from .vocabulary import assemble, content, read_config, special_tokens

# One text at a time gains nothing from the library's own pool of threads.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class Tokenizer:
    """A checkpoint's tokenizer.

    If the files hold none, prompts must be token ids and all text is empty.
    """

    def __init__(self, files: SmallFiles) -> None:
        self.config = read_config(files)
        self.library, self.source = assemble(files, self.config)
        self.present = bool(self.source)
        named, unnamed = special_tokens(self.library, self.config)
        self.named: dict[str, str] = {name: content(token) for name, token in named.items()}
        self.unnamed: list[str] = content(unnamed)
        added = self.library.get_added_tokens_decoder()
        self.special = {token for token, entry in added.items() if entry.special}
        self.special |= self.ids_of(*self.named.values()) & added.keys()
        decoder = self.library.decoder.__getstate__().decode() if self.library.decoder else "null"
        self._decoders = _kinds(json.loads(decoder))
        self.size = self.library.get_vocab_size()
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not self.present:
            raise ValueError(
                "the checkpoint has no tokenizer.json, so give prompt_token_ids, or name a model "
                "that has one in the option tokenizer"
            )
        checks.text("the prompt", text)
        # Unlike `encode`, the batch form releases the GIL.
        return self.library.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def vocabulary(self) -> dict[str, int]:
        return self.library.get_vocab()

    def decode(self, tokens: list[int]) -> str:
        return self.library.decode(tokens, skip_special_tokens=False)

    def ids_of(self, *tokens: str) -> set[int]:
        return {found for token in tokens if (found := self.library.token_to_id(token)) is not None}

    def token_bytes(self, token: int, opening: bool = False) -> bytes:
        """The bytes that a token adds to a text.

        If the token is `opening`, SentencePiece drops its leading space.
        """
        if opening:
            return self._spell(token, [])
        if token not in self._bytes:
            self._bytes[token] = self._spell(token, [token])
        return self._bytes[token]

    def byte_token(self, byte: int) -> int | None:
        """The token that spells this byte alone, if the vocabulary has one."""
        spellings = [
            f"<0x{byte:02X}>",
            *(char for char, value in BYTE_OF.items() if value == byte),
        ]
        tokens = sorted(self.ids_of(*spellings))
        return next((x for x in tokens if self.token_bytes(x) == bytes([byte])), None)

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def _spell(self, token: int, context: list[int]) -> bytes:
        piece = self.library.id_to_token(token)
        if piece is None:  # the model's vocabulary is often padded beyond the tokenizer's
            return b""
        if "ByteLevel" in self._decoders and all(char in BYTE_OF for char in piece):
            return bytes(BYTE_OF[char] for char in piece)
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[89A-F][0-9A-F]>", piece):
            return bytes([int(piece[3:5], 16)])
        return self.decode([*context, token])[len(self.decode(context)) :].encode()


def _kinds(decoder: dict[str, Any] | None) -> set[str]:
    if decoder is None:
        return set()
    return {decoder["type"]}.union(*map(_kinds, decoder.get("decoders", [])))
