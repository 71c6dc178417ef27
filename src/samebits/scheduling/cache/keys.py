"""Keys that name a block's contents. The engine and the cluster both make theirs here."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator, Mapping

UNSALTED = bytes(32)  # the root of a chain of keys


def key_root(cache_salt: str | None, adapter: bytes | None = None) -> bytes:
    """The key that starts a sequence's chain of block keys. `adapter` is the adapter's digest."""
    root = UNSALTED
    if cache_salt is not None:
        root = hashlib.sha256(b"salt:" + cache_salt.encode()).digest()
    return hashlib.sha256(b"adapter:" + adapter + root).digest() if adapter else root


def covering_prompt(root: bytes, prompt: "array[int]") -> bytes:
    """The root for a prompt that attends both ways, so that every block depends on all of it."""
    return hashlib.sha256(b"prompt:" + root + prompt.tobytes()).digest()


def private_root() -> bytes:
    """A random root, so that no other request can produce the block keys that follow it."""
    return secrets.token_bytes(32)


def block_keys(
    parent: bytes,
    tokens: "array[int]",
    depths: "array[int]",
    tiles: Mapping[int, bytes],
    block_size: int,
) -> Iterator[bytes]:
    """The key of each full block after `parent`.

    A key covers every token and depth up to the block's end, and every tile that starts before
    that. `tiles` maps first positions to digests.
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
