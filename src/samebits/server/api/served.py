"""The model that a server or a batch answers with."""

import asyncio
from dataclasses import replace
from typing import Any, Self

from ...chat.turn import ChatTurn
from ...config import EngineConfig
from ...intake.checked import ModelInfo
from ...intake.intake import Intake
from ...intake.processor import Processor
from ...journal.recorder import Recorder
from ...journal.stored import Store
from ...util.errors import RequestError
from ...worker.service import Service
from ..errors import unknown_model
from ..limits import MAX_LOGPROBS, MAX_TRAINER_LOGPROBS
from ..options import ServerOptions


class Served:
    """The served model: its names, its options and its intake."""

    def __init__(
        self,
        options: ServerOptions,
        info: ModelInfo,
        processor: Processor,
        config: EngineConfig,
        recorder: Recorder | None = None,
    ) -> None:
        if config.max_logprobs is None:
            limit = MAX_TRAINER_LOGPROBS if options.enable_updates else MAX_LOGPROBS
            config = replace(config, max_logprobs=limit)
        self.options, self.model_names = options, options.served_model_name
        self.config, self.intake = config, Intake(info, processor, config)
        for name in info.named_adapters:
            self.check_adapter_name(name)
        self.store: Store | None = None  # a batch has none
        self.recorder = recorder
        if recorder:
            recorder.note(info)

    @classmethod
    def of(cls, service: Service, options: ServerOptions) -> Self:
        return cls(
            options, service.engine.info, service.processor, service.config, service.recorder
        )

    async def adopt(self, info: ModelInfo) -> None:
        """Go on under the weights and adapters that a command has left."""
        self.intake = self.intake.with_info(info)
        if self.recorder:
            await asyncio.wrap_future(self.recorder.thread.submit(self.recorder.note, info))

    @property
    def names(self) -> list[str]:
        return [*self.model_names, *self.intake.info.named_adapters]

    def intake_for(self, name: str | None) -> Intake:
        self.check_name(name)
        named = self.intake.info.named_adapters.get(name or "")
        return self.intake.with_adapter(named.digest) if named else self.intake

    def with_template(self, turn: ChatTurn, body: Any) -> ChatTurn:
        """The turn, under the request's own chat template if it has one."""
        self.check_template(body.chat_template or None)
        return replace(turn, template=body.chat_template) if body.chat_template else turn

    def check_template(self, template: str | None) -> None:
        if template is not None and not self.options.trust_request_chat_template:
            raise ValueError("chat_template in a request needs --trust-request-chat-template")

    def check_adapter_name(self, name: str) -> None:
        if name in self.model_names:
            raise RequestError(f"an adapter cannot be named {name!r}, as the model is")

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            raise unknown_model(name, self.names)
