"""Downloads a model's files from the Hub."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from tqdm import tqdm


class _NoBar(tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(model: str, names: list[str], revision: str | None, *, progress: bool) -> Path:
    """The snapshot's folder, which is named for its commit."""
    try:
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, allow_patterns=names, tqdm_class=tqdm if progress else _NoBar
        )
    except HFValidationError:
        raise ValueError(f"{model} is neither a folder nor a Hub id") from None
    except Exception as error:  # the client's errors share no base class with its transport's
        reason = " ".join(str(error).split("\n\n")[0].split())
        raise ValueError(
            f"{model} is not a folder, and the Hub did not give it: {reason}"
        ) from None
    return Path(folder)
