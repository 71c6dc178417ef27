"""Downloads a model's files from the Hub."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

LOG_IN = (
    "A gated or private model needs a token: ask for access on its page, and then log in with "
    "`hf auth login` or set HF_TOKEN."
)


class _NoBar(tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(
    model: str, names: list[str], revision: str | None, cache: str | None, *, progress: bool = False
) -> Path:
    """The snapshot's folder, which is named for its commit."""
    bar = tqdm if progress else _NoBar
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
