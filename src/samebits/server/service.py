"""An engine process and the application in front of it."""

from typing import Self

from ..chat.template import ChatTemplate
from ..checkpoints.base import Checkpoint
from ..config import EngineConfig
from ..text.tokenizer import Tokenizer
from ..worker.client import EngineClient
from .api.common import Served
from .app import create_app
from .options import ServerOptions


class Service:
    def __init__(self, model: str, config: EngineConfig, options: ServerOptions) -> None:
        checkpoint, override = Checkpoint(model, config.revision), options.template_source()
        tokenizer = Tokenizer(checkpoint)
        template = ChatTemplate(checkpoint, tokenizer, override)
        names = options.served_model_name or [model]
        self.engine = engine = EngineClient(checkpoint, config, override, names[0])
        self.app = create_app(Served(names, engine.info, tokenizer, template), engine, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()
