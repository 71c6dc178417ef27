"""Receives a body of tensors into a temporary file, so that nothing is used until it is whole."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from ..weights.transfer import PIECE, ReceivedTensors
from .errors import ApiError

WEIGHTS_PATH, ADAPTER_PATH = "/update_weights_from_tensors", "/v1/load_lora_adapter_from_tensors"
BYTES_A_PARAMETER = 8  # float32, and a tied tensor may come twice
HEADER_BYTES = 16 << 20
SILENT_SECONDS = 120  # a sender whose machine has gone sends no disconnect


@contextlib.asynccontextmanager
async def received(request: Request, parameters: int) -> AsyncIterator[ReceivedTensors]:
    with tempfile.NamedTemporaryFile(prefix="samebits-update-") as file:
        try:
            async for piece in _pieces(request, BYTES_A_PARAMETER * parameters + HEADER_BYTES):
                await asyncio.to_thread(file.write, piece)
            file.flush()
        except (ClientDisconnect, TimeoutError):
            raise ApiError(400, "the sender stopped before the tensors were whole") from None
        except OSError as error:
            raise ApiError(507, f"cannot hold the tensors in TMPDIR: {error.strerror}") from None
        yield ReceivedTensors(file.name)


async def _pieces(request: Request, limit: int) -> AsyncIterator[bytes]:
    chunks, size, declared = request.stream(), 0, int(request.headers.get("content-length", 0))
    gathered: list[bytes] = []
    while max(size, declared) <= limit:
        async with asyncio.timeout(SILENT_SECONDS):
            chunk = await anext(chunks)
        gathered.append(chunk)
        if not chunk or size // PIECE != (size := size + len(chunk)) // PIECE:
            yield b"".join(gathered)
            gathered = []
        if not chunk:
            return
    raise ApiError(413, f"the body is larger than {limit} bytes, the limit for this model")
