"""Responses as bytes."""

import json
from collections.abc import Iterator
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

SLICE = 256  # list entries that are encoded at a time


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def encode_large(value: Json) -> bytes:
    """Encode a large value a piece at a time, since `json` holds the GIL and would stall every
    stream.
    """
    return b"".join(_pieces(value))


def json_response(value: Json) -> Response:
    return Response(encode_large(value), media_type="application/json")


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from _pieces(item)
        yield b"}"
    elif isinstance(value, list) and value:
        is_choices = isinstance(value[0], dict) and "index" in value[0]
        for start in range(0, len(value), 1 if is_choices else SLICE):
            yield b"," if start else b"["
            if is_choices:
                yield from _pieces(value[start])
            else:
                yield encode(value[start : start + SLICE])[1:-1]
        yield b"]"
    else:
        yield encode(value)
