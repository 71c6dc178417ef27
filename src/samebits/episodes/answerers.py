"""The models that answer recorded steps again: one that is loaded here, or a server's."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

from ..config import CHECKING_DRAFTS, EngineConfig
from ..engine.core import Engine
from ..engine.request import Request
from ..engine.start import start_engine
from ..intake.intake import Intake
from ..intake.source import params_from
from ..journal.describing import describe_origin, describe_request, describe_setup
from ..journal.reruns import Rerun
from ..journal.steps import Setup, Step
from ..loading.model import find_checkpoint, pinned
from ..params import LoRARequest
from ..tools.endpoint import Endpoint

CONNECTIONS = 16


class Answerer(Protocol):
    def answer(self, setup: Setup, reruns: list[Rerun]) -> list[Step | ValueError]:
        """Each rerun's new step, or its refusal. They were recorded under `setup`."""

    def close(self) -> None: ...


class LocalModel:
    """Loads the recorded model with the recorded options, except where the caller gives others."""

    def __init__(self, model: str | None, options: dict[str, Any], checks_only: bool) -> None:
        """With `checks_only`, the recorded answers are expected to come again."""
        self._model, self._options, self._checks_only = model, options, checks_only
        self._engine: Engine | None = None
        self._loaded: tuple[Any, ...] = ()  # the model, the options and the updates of that engine
        self._origin: dict[str, Any] = {}

    def answer(self, setup: Setup, reruns: list[Rerun]) -> list[Step | ValueError]:
        engine = self._load(setup)
        try:
            intake, _held = _intake_for(engine, setup)
        except ValueError as error:
            return [error] * len(reruns)
        built = [_build(engine, intake, str(i), rerun) for i, rerun in enumerate(reruns)]
        engine.submit([x for x in built if isinstance(x, Request)])
        engine.drain()
        engine.requests.collect()

        def describe(request: Request) -> Step:
            found = replace(describe_setup(engine.info, request.checked), **self._origin)
            return describe_request(intake, request, found)

        return [describe(x) if isinstance(x, Request) else x for x in built]

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine, self._loaded = None, ()

    def _load(self, setup: Setup) -> Engine:
        model, options, updates = self._model or setup.model, dict(setup.options), setup.updates
        if not model:
            raise ValueError("the record does not say where this step's model is; give --model")
        if model != setup.model:
            options.pop("revision", None)
            updates = []
        if setup.parts["device"] == "cpu":
            options["device"] = "cpu"
        options |= self._options
        if self._checks_only and options.get("kv_layout") != "shared":
            options.setdefault("speculative_config", CHECKING_DRAFTS)
        if not self._engine or self._loaded != (model, options, updates):
            self.close()
            config = EngineConfig(**options)
            with _advising(is_recorded=self._model is None):
                checkpoint = find_checkpoint(model, config)
                self._engine = start_engine(checkpoint, config)
                for folder in updates:
                    self._engine.updates.update_weights(folder)
            self._origin = describe_origin(*pinned(model, checkpoint, config), self._engine.info)
            self._loaded = model, options, updates
        return self._engine


class ServedModel:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def answer(self, setup: Setup, reruns: list[Rerun]) -> list[Step | ValueError]:
        def ask(rerun: Rerun) -> Step | ValueError:
            body = rerun._asdict()
            if rerun.model not in self._endpoint.models:
                del body["model"]
            try:
                step = Step.from_json(self._endpoint.post("/replay", body.pop("params") | body))
            except ValueError as error:
                return error
            is_the_same = step.setup.fingerprint == setup.fingerprint
            return replace(step, setup=setup) if is_the_same else step

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return list(pool.map(ask, reruns))

    def close(self) -> None:
        pass


def _intake_for(engine: Engine, setup: Setup) -> tuple[Intake, object]:
    """The intake for the recorded adapter: one of `lora_modules`, or else its recorded folder."""
    if name := engine.info.adapter_named(setup.parts["adapter"]):
        return engine.intake.with_adapter(engine.info.named_adapters[name].digest), None
    return engine.intake_for(setup.adapter and LoRARequest("recorded", 1, setup.adapter))


def _build(engine: Engine, intake: Intake, name: str, rerun: Rerun) -> Request | ValueError:
    try:
        request = engine.build(name, rerun.check(intake, params_from(rerun.params)))
    except ValueError as error:
        return error
    assert isinstance(request, Request)
    return request


@contextlib.contextmanager
def _advising(is_recorded: bool) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not is_recorded:
            raise
        raise ValueError(
            f"the recorded model does not load; --model can say where it is now: {error}"
        ) from None
