"""Stores values so that what they share is kept once, as the turns of a conversation need.

A value is cut where its own bytes say so, so an edit moves only the cuts beside it. The digests of
its chunks are grouped in the same way, up to one root. A value that extends another therefore adds
only its new chunks, and a few nodes above them. Each node counts its users.
"""

import hashlib
import zlib
from collections.abc import Iterator
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from .database import RecordError

DIGEST_BYTES = 16
MIN_CHUNK, MAX_CHUNK, WINDOW = 128, 4096, 24  # in bytes
CUT_BITS = 9  # one place in 2 ** this may be a cut
MEAN_CHILDREN, MAX_CHILDREN = 8, 64
SLICE = 1 << 20  # bytes that are searched for cuts at once
BYTE_HASHES = np.frombuffer(hashlib.shake_128(b"chunks").digest(4 * 256), "<u4")


class _Node(NamedTuple):
    digest: bytes
    height: int  # 0 for a chunk
    data: bytes
    children: "list[_Node]"


def put(connection: Connection, *parts: bytes) -> bytes:
    """Store the parts as one value, and return its digest. No chunk spans two parts."""
    nodes = [_node(0, chunk, []) for part in parts for chunk in _chunks(part)]
    while len(nodes) > 1:
        nodes = [
            _node(group[0].height + 1, b"".join(child.digest for child in group), group)
            for group in _groups(nodes)
        ]
    _add_user(connection, nodes[0])
    return nodes[0].digest


def get(connection: Connection, digest: bytes) -> bytes:
    query = "SELECT height, data FROM chunks WHERE digest = ?"
    try:
        height, data = connection.execute(query, (digest,)).fetchone()
        data = data if height else zlib.decompress(data)
        is_intact = _node(height, data, []).digest == digest
    except (TypeError, ValueError, zlib.error):
        is_intact = False
    if not is_intact:
        raise RecordError("the record is damaged: a stored value is missing or has changed")
    return b"".join(get(connection, child) for child in _digests(data)) if height else data


def release(connection: Connection, digest: bytes) -> None:
    """Undo one `put`, and delete the nodes that nothing else uses."""
    connection.execute("UPDATE chunks SET users = users - 1 WHERE digest = ?", (digest,))
    query = """SELECT height, data FROM chunks
        WHERE digest = ? AND users = 0 AND typeof(data) = 'blob'"""
    if unused := connection.execute(query, (digest,)).fetchone():
        connection.execute("DELETE FROM chunks WHERE digest = ?", (digest,))
        for child in _digests(unused["data"]) if unused["height"] else ():
            release(connection, child)


def _add_user(connection: Connection, node: _Node) -> None:
    query = "UPDATE chunks SET users = users + 1 WHERE digest = ?"
    if not connection.execute(query, (node.digest,)).rowcount:
        data = node.data if node.height else zlib.compress(node.data, 1)
        connection.execute("INSERT INTO chunks VALUES (?, ?, 1, ?)", (*node[:2], data))
        for child in node.children:
            _add_user(connection, child)


def _node(height: int, data: bytes, children: list[_Node]) -> _Node:
    digest = hashlib.sha256(bytes([height]) + data).digest()[:DIGEST_BYTES]
    return _Node(digest, height, data, children)


def _chunks(data: bytes) -> Iterator[bytes]:
    start = 0
    for cut in (*_possible_cuts(data), len(data)):
        while cut - start > MAX_CHUNK:
            yield data[start : (start := start + MAX_CHUNK)]
        if cut - start >= MIN_CHUNK or cut == len(data):
            yield data[start : (start := cut)]


def _possible_cuts(data: bytes) -> Iterator[int]:
    """The places where a hash of the preceding bytes is small."""
    for start in range(0, len(data) - MIN_CHUNK, SLICE):
        values = np.frombuffer(data[start : min(start + SLICE + WINDOW, len(data) - 1)], np.uint8)
        sums = BYTE_HASHES[values].cumsum(dtype=np.uint32)
        hashes = sums[WINDOW:] - sums[:-WINDOW]
        yield from (np.flatnonzero(hashes >> 32 - CUT_BITS == 0) + start + WINDOW + 1).tolist()


def _groups(nodes: list[_Node]) -> Iterator[list[_Node]]:
    group: list[_Node] = []
    for node in nodes:
        group.append(node)
        if len(group) == MAX_CHILDREN or (len(group) > 1 and node.digest[0] % MEAN_CHILDREN == 0):
            yield group
            group = []
    if group:
        yield group


def _digests(data: bytes) -> list[bytes]:
    return [data[i : i + DIGEST_BYTES] for i in range(0, len(data), DIGEST_BYTES)]
