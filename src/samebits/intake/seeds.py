"""The seed and the noise key of each prompt.

A noise key is a seed combined with a hash of the prompt, so prompts that share a seed still get
independent noise. For one prompt, either of the two gives the other.
"""

import hashlib
import secrets
import threading
from array import array
from typing import NamedTuple

from ..params import SamplingParams
from .checked import CheckedPrompt

SEED_BITS = 53  # so that any client's JSON keeps a seed exactly
MAX_COUNTED_PROMPTS = 1 << 20  # about 100 MB of counts
MAX_SKIPPED_DRAWS = 1 << 16  # how far ahead `reserve` looks for a stored key


class Noise(NamedTuple):
    seed: int | None  # None if the request gave only a noise key
    key: int


def noise_key_for(seed: int, prompt: CheckedPrompt) -> int:
    return _mix(seed, _digest(prompt))


class Seeds:
    """Gives each prompt its noise. Under an engine's seed, a prompt that brings no seed gets a key
    from that seed, the prompt, and how often the prompt has been asked.
    """

    def __init__(self, engine_seed: int | None) -> None:
        self._lock = threading.Lock()
        self.restart(engine_seed)

    def restart(self, engine_seed: int | None) -> None:
        """Forget all counts, and go on under this seed."""
        with self._lock:
            self._engine_seed = engine_seed
            self._counts: dict[bytes, int] = {}
            self._first_count = 0  # the count of any prompt that is not in `_counts`
            self._reserved: set[tuple[bytes, int]] = set()  # counts to skip

    def noise_for(self, prompt: CheckedPrompt, params: SamplingParams) -> Noise:
        if params.noise_key is not None:
            return Noise(params.seed, params.noise_key)
        digest, seed = _digest(prompt), params.seed
        if seed is None and self._engine_seed is None:
            seed = secrets.randbits(SEED_BITS)
        elif seed is None:
            with self._lock:
                self._set_count(digest, count := self._next_count(digest))
            seed = _mix(self._key(digest, count), digest)
        return Noise(seed, _mix(seed, digest))

    def reserve(self, prompt: CheckedPrompt, key: int) -> bool:
        """Keep a stored result's key from being drawn again. Returns whether the engine's seed
        gives that key to that prompt at all.
        """
        digest = _digest(prompt)
        with self._lock:
            first = self._next_count(digest)
            counts = range(first, first + MAX_SKIPPED_DRAWS)
            count = next((x for x in counts if self._key(digest, x) == key), None)
            if count == first:
                self._set_count(digest, count)
            elif count:
                self._reserved.add((digest, count))
        return count is not None

    def _next_count(self, digest: bytes) -> int:
        count = self._counts.get(digest, self._first_count) + 1
        while (digest, count) in self._reserved:
            count += 1
        return count

    def _set_count(self, digest: bytes, count: int) -> None:
        """Record a prompt's count.

        A full table is emptied, and counting restarts above its highest count, so no key repeats.
        """
        self._counts[digest] = count
        if len(self._counts) > MAX_COUNTED_PROMPTS:
            self._first_count, self._counts = max(self._counts.values()), {}

    def _key(self, digest: bytes, count: int) -> int:
        return _hash(f"{self._engine_seed}/{count}/".encode() + digest)


def _digest(prompt: CheckedPrompt) -> bytes:
    pixels = b"".join(tile.picture.digest for tile in prompt.tiles)
    return hashlib.blake2b(array("i", prompt.tokens).tobytes() + pixels, digest_size=12).digest()


def _mix(seed: int, digest: bytes) -> int:
    """The noise key of a seed. On numbers of SEED_BITS it is its own inverse."""
    high, low = divmod(seed, 1 << SEED_BITS)
    return low ^ _hash(b"noise %d/" % high + digest)


def _hash(data: bytes) -> int:
    digest = hashlib.blake2b(data, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> (64 - SEED_BITS)


def derived_seed(*parts: object) -> int:
    """A seed that follows from these numbers and texts alone."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()) % 2**SEED_BITS
