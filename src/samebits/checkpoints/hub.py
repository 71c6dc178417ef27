"""Downloads a model's files from the Hub."""

import logging
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled
from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_IN = (
    "A gated or private model needs a token: ask for access on its page, and then log in with "
    "`hf auth login` or set HF_TOKEN."
)


def _one_bar(title: str | None) -> type[Any]:
    """The client draws three bars. Only that of the bytes written stays, and only with a title."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **given: Any) -> None:
            is_shown = title and "total_fmt" in given.pop("bar_format", "")
            own = {"desc": title, "leave": False, "disable": None if is_shown else True}
            super().__init__(*arguments, **given | own)

        def set_description(self, *_: Any) -> None:
            self.close()  # the client renames it when all is done

        def set_postfix_str(self, *_: Any, **__: Any) -> None:
            """That would show the rate twice."""

    return Bar


def download(
    model: str, names: list[str], revision: str | None, cache: str | None, *, progress: bool = False
) -> Path:
    """The snapshot's folder, which is named for its commit."""
    if progress:
        log.info(
            "Downloading %s of %s", names[0] if len(names) == 1 else f"{len(names)} files", model
        )
    bar = _one_bar("Downloading" if progress and not are_progress_bars_disabled() else None)
    try:
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, cache_dir=cache, allow_patterns=names, tqdm_class=bar
        )
    except errors.HFValidationError:
        raise ValueError(f"{model} is neither a folder nor a Hub id") from None
    except Exception as error:  # the client's errors share no base class with its transport's
        advice = LOG_IN if isinstance(error, errors.RepositoryNotFoundError) else ""
        reason = " ".join(f"{error} {advice}".split())
        raise ValueError(
            f"{model} is not a folder, and the Hub did not give it: {reason}"
        ) from None
    return Path(folder)


def list_files(model: str, commit: str, cache: str | None) -> set[str]:
    """As `download` saw them. Offline, a cache that another tool filled may have no list."""
    try:
        files = huggingface_hub.get_cached_repo_tree(model, revision=commit, cache_dir=cache)
    except errors.CachedRepoTreeNotFoundError:
        return set()
    return {file.path for file in files}
