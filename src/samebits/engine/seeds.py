"""Seeds for requests that bring none."""

import hashlib
import secrets
import threading
from array import array

from .checked import CheckedPrompt

SEED_BITS = 53  # any client's JSON keeps so many


class Seeds:
    """Under an engine's seed, a seed follows from the prompt and how often that was asked."""

    def __init__(self, engine_seed: int | None) -> None:
        self._engine_seed = engine_seed
        self._asked: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def draw(self, checked: CheckedPrompt) -> int:
        if self._engine_seed is None:
            return secrets.randbits(SEED_BITS)
        pixels = b"".join(tile.picture.digest for tile in checked.tiles)
        contents = array("i", checked.tokens).tobytes() + pixels
        prompt = hashlib.blake2b(contents, digest_size=12).digest()
        with self._lock:
            times = self._asked[prompt] = self._asked.get(prompt, 0) + 1
        digest = hashlib.blake2b(b"%d/%d/" % (self._engine_seed, times) + prompt, digest_size=8)
        return int.from_bytes(digest.digest(), "little") >> (64 - SEED_BITS)
