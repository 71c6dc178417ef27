"""The routes of `--enable-updates`, which change what the server answers with."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import AliasChoices, Field

from ..engine.updates import SLEEPING_PARTS, Running
from ..intake.checked import ModelInfo
from ..weights.transfer import ReceivedTensors
from ..worker.messages import Command
from .access import check_key
from .api.bodies import Body
from .api.encoding import Json
from .errors import ApiError
from .handler import Handler
from .uploads import ADAPTER_PATH, WEIGHTS_PATH, received

TENSORS = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}


class UpdateRequest(Body):
    weight_dir: str = Field(validation_alias=AliasChoices("weight_dir", "model_path", "path"))
    running: Running = "wait"


class UnloadRequest(Body):
    lora_name: str = Field(min_length=1)
    lora_int_id: int | None = None


class LoadRequest(UnloadRequest):
    lora_path: str = Field(min_length=1)
    load_inplace: bool | None = None


class Admin:
    """The admin routes.

    Commands run one at a time, and a command that has begun finishes even if its client leaves.
    """

    def __init__(self, handler: Handler) -> None:
        self._handler, self._served, self._turn = handler, handler.served, asyncio.Lock()
        self._paused, self._draining, self._asleep = False, False, set[str]()

    def add_routes(self, app: FastAPI) -> None:
        routes = APIRouter(dependencies=[Depends(self._check_key)])
        for path in ("/update_weights", "/update_weights_from_disk"):
            routes.post(path)(self.update_weights)
        routes.post(WEIGHTS_PATH, openapi_extra=TENSORS)(self.update_weights_from_tensors)
        routes.post(ADAPTER_PATH, openapi_extra=TENSORS)(self.load_lora_adapter_from_tensors)
        for route in (self.pause, self.resume, self.sleep, self.wake_up, self.reset_prefix_cache):
            routes.post(f"/{route.__name__}")(route)
        for probe in (self.is_paused, self.is_sleeping, self.server_info, self.get_world_size):
            app.get(f"/{probe.__name__}")(probe)  # these change nothing
        for change in (self.load_lora_adapter, self.unload_lora_adapter):
            routes.post(f"/v1/{change.__name__}", response_class=PlainTextResponse)(change)
        app.include_router(routes)

    async def update_weights(self, body: UpdateRequest) -> Json:
        info = await self._run(Command("update_weights", (body.weight_dir,), body.running))
        return {"success": True, "fingerprint": info.fingerprint}

    async def update_weights_from_tensors(
        self, request: Request, running: Running = "wait"
    ) -> Json:
        """Update from a safetensors body. Nothing changes unless all of it arrives and fits."""
        async with self._received(request) as tensors:
            info = await self._run(Command("update_weights", (tensors,), running))
        return {"success": True, "fingerprint": info.fingerprint}

    async def load_lora_adapter_from_tensors(
        self, request: Request, lora_name: Annotated[str, Query(min_length=1)]
    ) -> Json:
        """Load or replace an adapter from a safetensors body."""
        self._served.check_adapter_name(lora_name)
        async with self._received(request) as tensors:
            info = await self._run(Command("load_adapter", (lora_name, tensors)))
        digest = info.named_adapters[lora_name].digest
        return {"success": True, "fingerprint": info.fingerprint_with(digest)}

    async def pause(self, mode: Literal["abort", "wait", "keep"] = "abort") -> Json:
        """Make new requests wait.

        Running ones are aborted, awaited or kept running, as `mode` says.
        """
        self._paused = True
        self._admit()
        if mode == "abort":
            await self._handler.engines.command(Command("abort"))
        elif mode == "wait":
            await self._run(Command("drain"))
        return {"status": "paused"}

    async def resume(self) -> Json:
        self._paused = False
        self._admit()
        return {"status": "resumed"}

    async def sleep(self, level: int = 1) -> Json:
        await self._run(Command("sleep", (level,)))
        return await self.is_sleeping()

    async def wake_up(self, tags: Annotated[list[str] | None, Query()] = None) -> Json:
        await self._run(Command("wake_up", (tags or SLEEPING_PARTS,)))
        return await self.is_sleeping()

    async def reset_prefix_cache(self) -> Json:
        await self._run(Command("reset_prefix_cache"))
        return {"success": True}

    async def is_paused(self) -> Json:
        return {"is_paused": self._paused}

    async def is_sleeping(self) -> Json:
        return {"is_sleeping": bool(self._asleep)}

    async def server_info(self) -> Json:
        config, info = self._served.config, self._served.intake.info
        model = {"model": self._served.names[0], "max_model_len": info.max_model_len}
        for name in ("logprobs_mode", "return_sampling_mask", "max_logprobs", "dtype"):
            model[name] = getattr(config, name)
        settings = {
            "model_config": model,
            "lora_config": {
                "max_lora_rank": config.max_lora_rank,
                "max_loras": config.max_loras or 2**31,
            },
            # An update or an adapter reaches every replica, so a trainer sees them as one engine.
            "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": 1},
            "weight_transfer_config": None,
        }
        own = {"fingerprint": info.fingerprint, "fingerprint_parts": info.fingerprint_parts}
        return {"vllm_config": settings} | own

    async def get_world_size(self) -> Json:
        return {"world_size": 1}

    async def load_lora_adapter(self, body: LoadRequest) -> str:
        self._served.check_adapter_name(name := body.lora_name)
        if name in self._served.names and not body.load_inplace:
            raise ApiError(400, f"the adapter {name!r} is loaded; load_inplace would replace it")
        await self._run(Command("load_adapter", (name, body.lora_path)))
        return f"The adapter {name} is loaded"

    async def unload_lora_adapter(self, body: UnloadRequest) -> str:
        if (name := body.lora_name) not in self._served.intake.info.named_adapters:
            raise ApiError(404, f"no adapter is named {name[:200]!r}", "lora_name")
        await self._run(Command("unload_adapter", (name,)))
        return f"The adapter {name} is unloaded"

    async def _check_key(self, request: Request) -> None:
        if keys := self._served.options.admin_keys():
            check_key(request.headers, keys, "admin's key")

    def _received(self, request: Request) -> AbstractAsyncContextManager[ReceivedTensors]:
        if not self._served.options.admin_keys():
            raise ApiError(403, "tensors need the admin's key; start with --admin-api-key")
        return received(request, self._served.intake.info.parameters)

    async def _run(self, command: Command) -> ModelInfo:
        return await asyncio.shield(self._run_in_turn(command))

    async def _run_in_turn(self, command: Command) -> ModelInfo:
        async with self._turn:
            self._draining = command.drains
            self._admit()
            try:
                info = await self._handler.engines.command(command)
                await self._served.adopt(info)
                if command.name == "sleep":
                    self._asleep = set(SLEEPING_PARTS)
                elif command.name == "wake_up":
                    self._asleep -= set(*command.arguments)
                return info
            finally:
                self._draining = False
                self._admit()

    def _admit(self) -> None:
        if self._paused or self._draining or self._asleep:
            self._handler.admitting.clear()
        else:
            self._handler.admitting.set()
