"""A checkpoint as the options describe it, and what turns its inputs into tokens."""

import os
from pathlib import Path

from ..chat.template import ChatTemplate
from ..checkpoints.base import Checkpoint
from ..config import EngineConfig
from ..text.tokenizer import Tokenizer
from ..util.files import read_text


def open_checkpoint(model: str | os.PathLike[str], config: EngineConfig) -> Checkpoint:
    return Checkpoint(model, config.revision)


class Processor:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        self.template = ChatTemplate(checkpoint, self.tokenizer, template_source(config))


def template_source(config: EngineConfig) -> str | None:
    given = config.chat_template
    return given if given is None or "{{" in given or "{%" in given else read_text(Path(given))
