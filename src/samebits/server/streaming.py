"""Sends a reply's events to a client, which may read slowly, or not at all."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from ..util.errors import RequestError
from ..worker.messages import Delta
from .api.common import Generating
from .errors import EXPECTED, explain
from .limits import MAX_UNREAD_BYTES
from .observing.report import RequestReport

KEEP_ALIVE_SECONDS = 5.0  # clients and proxies give up on a silent stream, and prefills can be long


class EventStream:
    """A reply's events, waiting for the client.

    Deltas are encoded on arrival, so the backlog's size is known and bounded.
    """

    def __init__(
        self,
        api: Generating,
        deltas: AsyncIterator[Delta],
        release: Callable[[], None],
        store: Callable[[], Awaitable[None]],
        report: RequestReport,
    ) -> None:
        """`release` aborts the request in the engine, and `store` keeps the finished reply."""
        self._api, self._release, self._store, self._report = api, release, store, report
        self._unread = deque[tuple[bytes, int]]()  # events, each with its share of the backlog
        self._backlog, self._changed = 0, asyncio.Event()
        self._add(api.stream_start())
        self._filling = asyncio.create_task(self._fill(deltas))
        self._filling.add_done_callback(lambda _: self._changed.set())

    def close(self) -> None:
        self._filling.cancel()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._unread or not self._filling.done():
            if self._unread:
                events, counted = self._unread.popleft()
                self._backlog -= counted
                yield events
                continue
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), KEEP_ALIVE_SECONDS)
            except TimeoutError:
                if not self._unread and not self._filling.done():
                    self._add(self._api.stream_keep_alive())
        self._filling.result()

    async def _fill(self, deltas: AsyncIterator[Delta]) -> None:
        try:
            async for delta in deltas:
                if self._backlog > MAX_UNREAD_BYTES:
                    raise RequestError(
                        f"the client has left more than {MAX_UNREAD_BYTES} bytes of the stream "
                        "unread, so the request was ended"
                    )
                if delta.prompt_logprobs:  # these are slow to encode, and have their own limit
                    self._add(await asyncio.to_thread(self._api.stream_delta, delta))
                else:
                    events = self._api.stream_delta(delta)
                    if delta.finish_reason:  # the client may refer to the reply once it ends
                        await self._store()
                    self._add(events, len(events))
                await asyncio.sleep(0)  # so that a burst of deltas is sent as it is encoded
            self._add(self._api.stream_end())
        except EXPECTED as error:
            self._report.status = (told := explain(error)).status
            self._add(self._api.stream_error(told))
        finally:
            self._release()

    def _add(self, events: bytes, counted: int = 0) -> None:
        if events:
            self._unread.append((events, counted))
            self._backlog += counted
            self._changed.set()
