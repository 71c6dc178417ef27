"""A checkpoint's tokenizer, chat template and image tiler."""

from pathlib import Path

from ..chat.template import ChatTemplate
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.files import Files
from ..config import EngineConfig
from ..media.tilers import read_tiler
from ..text.tokenizer import Tokenizer
from ..util.files import read_text


class Processor:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        files = checkpoint.files
        if checkpoint.adapter and checkpoint.adapter.has("tokenizer.json"):
            files = checkpoint.adapter
        self.commit: str | None = None  # set if the tokenizer came from its own Hub repository
        is_elsewhere = config.tokenizer not in (None, checkpoint.name)
        if is_elsewhere or config.tokenizer_revision not in (None, config.revision):
            name = files.name if config.tokenizer is None else config.tokenizer
            files = separate = Files(name, config.tokenizer_revision, config.download_dir)
            self.commit = separate.folder.name if separate.on_hub else None
        self.tokenizer = Tokenizer(files)
        if files is not checkpoint.files and not self.tokenizer.present:
            raise ValueError(f"the tokenizer {files.name} has no tokenizer.json")
        self.template = ChatTemplate(
            files, self.tokenizer, template_source(config), config.default_chat_template_kwargs
        )
        self.tiler = (
            read_tiler(checkpoint, config.mm_processor_kwargs) if config.max_images else None
        )


def template_source(config: EngineConfig) -> str | None:
    given = config.chat_template
    return given if given is None or "{{" in given or "{%" in given else read_text(Path(given))
