"""An engine process, and what it takes to check requests for it."""

from typing import Self

from ..config import EngineConfig
from ..engine.opening import open_checkpoint
from ..engine.processor import Processor
from ..worker.client import EngineClient
from .api.common import Served
from .options import ServerOptions


class Service:
    def __init__(self, model: str, config: EngineConfig, options: ServerOptions) -> None:
        checkpoint = open_checkpoint(model, config)
        processor = Processor(checkpoint, config)
        options = options.named(model)
        self.engine = EngineClient(checkpoint, config, options.served_model_name[0])
        self.served = Served(options, self.engine.info, processor, config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()
