"""Runs an admin's commands on one model, and holds its new requests back where they must wait."""

import asyncio

from ..engine.updates import SLEEPING_PARTS
from ..intake.checked import ModelInfo
from ..worker.messages import Command
from .api.served import Served
from .engines import Engines


class Controls:
    """Commands run one at a time, and one that has begun finishes even if its client leaves."""

    def __init__(self, served: Served, engines: Engines) -> None:
        self._served, self._engines, self._turn = served, engines, asyncio.Lock()
        self.is_paused, self._is_draining, self.asleep = False, False, set[str]()
        self._admitting = asyncio.Event()
        self._admitting.set()

    async def admit(self) -> None:
        """Wait for the end of any pause, sleep or update."""
        while not self._admitting.is_set():
            await self._admitting.wait()

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._update_admission()

    async def run(self, command: Command) -> ModelInfo:
        return await asyncio.shield(self._run_in_turn(command))

    async def _run_in_turn(self, command: Command) -> ModelInfo:
        async with self._turn:
            self._is_draining = command.drains
            self._update_admission()
            try:
                info = await self._engines.command(command)
                await self._served.adopt(info)
                if command.name == "sleep":
                    self.asleep = set(SLEEPING_PARTS)
                elif command.name == "wake_up":
                    self.asleep -= set(*command.arguments)
                return info
            finally:
                self._is_draining = False
                self._update_admission()

    def _update_admission(self) -> None:
        if self.is_paused or self._is_draining or self.asleep:
            self._admitting.clear()
        else:
            self._admitting.set()
