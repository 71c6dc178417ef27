"""Keys that name a block's contents. The engine and the cluster both make theirs here."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator

UNSALTED = bytes(32)  # the root of a chain of keys


def key_root(cache_salt: str | None) -> bytes:
    return (
        UNSALTED if cache_salt is None else hashlib.sha256(b"salt:" + cache_salt.encode()).digest()
    )


def private_root() -> bytes:
    """No other request can make the keys that follow it."""
    return secrets.token_bytes(32)


def block_keys(
    parent: bytes, tokens: "array[int]", depths: "array[int]", block_size: int
) -> Iterator[bytes]:
    """The key of each full block after `parent`'s. It names every token and depth up to its end."""
    for stop in range(block_size, len(depths) + 1, block_size):
        block = slice(stop - block_size, stop)
        parent = hashlib.sha256(parent + tokens[block].tobytes() + depths[block].tobytes()).digest()
        yield parent
