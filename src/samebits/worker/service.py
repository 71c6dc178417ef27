"""An engine process, with the processor that checks requests for it."""

from typing import Self

from ..config import EngineConfig
from ..intake.processor import Processor
from ..journal.recorder import Recorder
from ..loading.model import find_checkpoint
from .client import EngineClient


class Service:
    def __init__(self, model: str, config: EngineConfig, name: str | None) -> None:
        """`name` labels the engine's metrics. Without one there are none."""
        checkpoint = find_checkpoint(model, config)
        self.config, self.processor = config, Processor(checkpoint, config)
        self.recorder = Recorder.open(model, checkpoint, config)
        self.engine = EngineClient(checkpoint, config, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()
        if self.recorder:
            self.recorder.close()
