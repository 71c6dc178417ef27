"""The routes of `--enable-updates`, which change what the server answers with.

On a server with several models, each takes the query parameter `model`.
"""

from contextlib import AbstractAsyncContextManager
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import AliasChoices, Field

from ..engine.updates import SLEEPING_PARTS, Running
from ..weights.transfer import ReceivedTensors
from ..worker.messages import Command
from .access import check_key
from .api.bodies import Body
from .api.encoding import Json
from .asking import Asked, catalog_of, handler_for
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


async def _check_key(request: Request) -> None:
    if keys := catalog_of(request).options.admin_keys():
        check_key(request.headers, keys, "admin's key")


async def _handler_to_change(request: Request, model: str | None = None) -> Handler:
    return await handler_for(request, model, changes=True)


Changed = Annotated[Handler, Depends(_handler_to_change)]
commands, probes = APIRouter(dependencies=[Depends(_check_key)]), APIRouter()


@commands.post("/update_weights_from_disk")
@commands.post("/update_weights")
async def update_weights(body: UpdateRequest, handler: Changed) -> Json:
    info = await handler.controls.run(Command("update_weights", (body.weight_dir,), body.running))
    return {"success": True, "fingerprint": info.fingerprint}


@commands.post(WEIGHTS_PATH, openapi_extra=TENSORS)
async def update_weights_from_tensors(
    request: Request, handler: Changed, running: Running = "wait"
) -> Json:
    """Update from a safetensors body. Nothing changes unless all of it arrives and fits."""
    async with _received(request, handler) as tensors:
        info = await handler.controls.run(Command("update_weights", (tensors,), running))
    return {"success": True, "fingerprint": info.fingerprint}


@commands.post(ADAPTER_PATH, openapi_extra=TENSORS)
async def load_lora_adapter_from_tensors(
    request: Request, handler: Changed, lora_name: Annotated[str, Query(min_length=1)]
) -> Json:
    """Load or replace an adapter from a safetensors body."""
    _check_adapter_name(request, handler, lora_name)
    async with _received(request, handler) as tensors:
        info = await handler.controls.run(Command("load_adapter", (lora_name, tensors)))
    digest = info.named_adapters[lora_name].digest
    return {"success": True, "fingerprint": info.fingerprint_with(digest)}


@commands.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_lora_adapter(body: LoadRequest, request: Request, handler: Changed) -> str:
    _check_adapter_name(request, handler, name := body.lora_name)
    if name in handler.served.names and not body.load_inplace:
        raise ApiError(400, f"the adapter {name!r} is loaded; load_inplace would replace it")
    await handler.controls.run(Command("load_adapter", (name, body.lora_path)))
    return f"The adapter {name} is loaded"


@commands.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_lora_adapter(body: UnloadRequest, handler: Changed) -> str:
    if (name := body.lora_name) not in handler.served.intake.info.named_adapters:
        raise ApiError(404, f"no adapter is named {name[:200]!r}", "lora_name")
    await handler.controls.run(Command("unload_adapter", (name,)))
    return f"The adapter {name} is unloaded"


@commands.post("/pause")
async def pause(handler: Changed, mode: Literal["abort", "wait", "keep"] = "abort") -> Json:
    """Make new requests wait.

    Running ones are aborted, awaited or kept running, as `mode` says.
    """
    handler.controls.set_paused(True)
    if mode == "abort":
        await handler.engines.command(Command("abort"))
    elif mode == "wait":
        await handler.controls.run(Command("drain"))
    return {"status": "paused"}


@commands.post("/resume")
async def resume(handler: Asked) -> Json:
    handler.controls.set_paused(False)
    return {"status": "resumed"}


@commands.post("/sleep")
async def sleep(handler: Changed, level: int = 1) -> Json:
    await handler.controls.run(Command("sleep", (level,)))
    return await is_sleeping(handler)


@commands.post("/wake_up")
async def wake_up(handler: Asked, tags: Annotated[list[str] | None, Query()] = None) -> Json:
    await handler.controls.run(Command("wake_up", (tags or SLEEPING_PARTS,)))
    return await is_sleeping(handler)


@commands.post("/reset_prefix_cache")
async def reset_prefix_cache(handler: Asked) -> Json:
    await handler.controls.run(Command("reset_prefix_cache"))
    return {"success": True}


@probes.get("/is_paused")
async def is_paused(handler: Asked) -> Json:
    return {"is_paused": handler.controls.is_paused}


@probes.get("/is_sleeping")
async def is_sleeping(handler: Asked) -> Json:
    return {"is_sleeping": bool(handler.controls.asleep)}


@probes.get("/server_info")
async def server_info(handler: Asked) -> Json:
    config, info = handler.served.config, handler.served.intake.info
    model = {"model": handler.served.names[0], "max_model_len": info.max_model_len}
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


@probes.get("/get_world_size")
async def get_world_size() -> Json:
    return {"world_size": 1}


def _check_adapter_name(request: Request, handler: Handler, name: str) -> None:
    handler.served.check_adapter_name(name)
    if (owner := catalog_of(request).owner_of(name)) not in (None, handler.served.names[0]):
        raise ApiError(400, f"the name {name!r} belongs to the model {owner!r}", "lora_name")


def _received(request: Request, handler: Handler) -> AbstractAsyncContextManager[ReceivedTensors]:
    if not handler.served.options.admin_keys():
        raise ApiError(403, "tensors need the admin's key; start with --admin-api-key")
    return received(request, handler.served.intake.info.parameters)
