"""The time at which a stopping server ends the requests that are still open."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ..util.errors import Aborted


class Deadline:
    def __init__(self) -> None:
        self.when: float | None = None  # a time of the event loop
        self._waits: set[asyncio.Timeout] = set()

    def set(self, when: float) -> None:
        self.when = when
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(when)

    @contextlib.asynccontextmanager
    async def applied(self) -> AsyncIterator[None]:
        """A context that ends with a 503 at the deadline."""
        try:
            async with asyncio.timeout_at(self.when) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.remove(wait)
        except TimeoutError:
            raise Aborted("the server is stopping, and its --shutdown-timeout has passed") from None
