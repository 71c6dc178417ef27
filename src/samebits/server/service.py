"""An engine process and the application in front of it."""

from collections.abc import Callable
from typing import Self

from ..checkpoint import Checkpoint
from ..config import EngineConfig
from ..text.chat import ChatTemplate
from ..text.tokenizer import Tokenizer
from .app import Routes, create_app
from .client import EngineClient
from .exchange import Served
from .gate import Gate
from .metrics import Metrics
from .options import ServerOptions


class Service:
    def __init__(self, model: str, config: EngineConfig, options: ServerOptions) -> None:
        checkpoint, override = Checkpoint(model, config.revision), options.template_source()
        tokenizer = Tokenizer(checkpoint)
        template = ChatTemplate(checkpoint, tokenizer, override)
        if override:
            template.compile(override)
        self.engine = engine = EngineClient(checkpoint, config, override)
        served = Served(options.served_model_name or [model], engine.info, tokenizer, template)
        self._metrics = Metrics(served.names[0], engine.config)
        self.app = Gate(
            create_app(Routes(served, engine, self._metrics, options.max_num_queued_reqs)),
            options.keys(),
        )

    def listen(self, on_death: Callable[[], None]) -> None:
        self.engine.listen(self._metrics.record, on_death)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()
