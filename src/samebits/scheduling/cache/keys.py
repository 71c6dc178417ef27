"""Keys that name a block's contents. The engine and the cluster both make theirs here."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator, Mapping

UNSALTED = bytes(32)  # the root of a chain of keys


def key_root(cache_salt: str | None, adapter: bytes | None = None) -> bytes:
    """`adapter` is a digest of its numbers."""
    root = UNSALTED
    if cache_salt is not None:
        root = hashlib.sha256(b"salt:" + cache_salt.encode()).digest()
    return hashlib.sha256(b"adapter:" + adapter + root).digest() if adapter else root


def private_root() -> bytes:
    """No other request can make the keys that follow it."""
    return secrets.token_bytes(32)


def block_keys(
    parent: bytes,
    tokens: "array[int]",
    depths: "array[int]",
    tiles: Mapping[int, bytes],
    block_size: int,
) -> Iterator[bytes]:
    """The key of each full block after `parent`'s. It names every token and depth up to its end,
    and every tile that starts before that. `tiles` has their digests, by their first position.
    """
    pixels: dict[int, bytes] = {}
    for position, digest in tiles.items():
        index, offset = divmod(position, block_size)
        pixels[index] = pixels.get(index, b"") + bytes([offset]) + digest
    for index in range(len(depths) // block_size):
        block = slice(index * block_size, (index + 1) * block_size)
        contents = tokens[block].tobytes() + depths[block].tobytes() + pixels.get(index, b"")
        parent = hashlib.sha256(parent + contents).digest()
        yield parent
