"""One commit of a repository on the Hub, and its files in the client's cache.

A mirror may lack any route but that of a file itself. So the names come from the tree's listing, or
else from the model's record, or else each file is asked for. A file counts as absent only if one of
those says so, or under HF_HUB_OFFLINE: a passing error must not change what loads.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils.tqdm import disable_progress_bars

from .downloads import Downloads

LOG_IN = (
    "A gated or private model needs a token: ask for access on its page, and then log in with "
    "`hf auth login` or set HF_TOKEN."
)
GO_OFFLINE = "HF_HUB_OFFLINE=1 uses only what has been downloaded."


class Repository:
    """One commit of a Hub repository.

    Constructing it finds the commit, and fetches the files that match `patterns` if it can. `probe`
    is a file that the repository probably has.
    """

    def __init__(
        self, name: str, revision: str | None, cache: str | None, patterns: list[str], probe: str
    ) -> None:
        self._name, self._revision, self._cache = name, revision or "main", cache
        self.listing: set[str] | None = None
        self._found: dict[str, bool] = {}  # files asked for by name, if there is no listing
        try:
            with _quietly():
                self.folder = Path(
                    huggingface_hub.snapshot_download(
                        name, revision=revision, cache_dir=cache, allow_patterns=patterns
                    )
                )
            files = huggingface_hub.get_cached_repo_tree(
                name, revision=self.commit, cache_dir=cache
            )
            self.listing = {file.path for file in files}
        except errors.HFValidationError:
            hint = Downloads(cache).hint(name)
            raise ValueError(f"{name} is neither a folder nor a Hub id. {hint}") from None
        except errors.CachedRepoTreeNotFoundError as error:  # the snapshot came from the cache
            if not constants.is_offline_mode():
                with contextlib.suppress(ValueError):
                    self._open_without_tree(probe, error)
        except (errors.GatedRepoError, errors.RevisionNotFoundError) as error:
            self._refuse(error)
        except Exception as error:  # the client's errors share no base class with its transport's
            if constants.is_offline_mode():
                self._refuse(error)
            self._open_without_tree(probe, error)

    @property
    def commit(self) -> str:
        """The commit, which names the snapshot's folder and keeps all files to one revision."""
        return self.folder.name

    def has(self, file: str) -> bool:
        if (self.folder / file).exists():
            return True
        if self.listing is not None or constants.is_offline_mode():
            return file in (self.listing or ())
        if file not in self._found:
            self._found[file] = self._ask_for(file)
        return self._found[file]

    def download(self, file: str) -> None:
        try:
            huggingface_hub.hf_hub_download(
                self._name, file, revision=self.commit, cache_dir=self._cache
            )
        except Exception as error:
            self._refuse(error, file)

    def downloaded_bytes(self) -> int:
        total = 0
        for blob in self.folder.parents[1].glob("blobs/*"):
            with contextlib.suppress(OSError):  # it has just been renamed
                total += blob.stat().st_blocks * 512
        return total

    def _open_without_tree(self, probe: str, cause: Exception) -> None:
        try:
            record = huggingface_hub.model_info(self._name, revision=self._revision)
            commit = record.sha
            self.listing = {x.rfilename for x in record.siblings} if record.siblings else None
        except Exception:
            commit = None
        if not REGEX_COMMIT_HASH.fullmatch(commit := commit or self._commit_of(probe, cause) or ""):
            self._refuse(cause)
        cache = Path(self._cache or constants.HF_HUB_CACHE).expanduser().resolve()
        storage = cache / repo_folder_name(repo_id=self._name, repo_type="model")
        self.folder, reference = storage / "snapshots" / commit, storage / "refs" / self._revision
        if commit != self._revision:  # so that the revision is found offline
            with contextlib.suppress(OSError):
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(commit)

    def _commit_of(self, file: str, cause: Exception) -> str | None:
        """The commit from a file's response, which the Hub names even if the file is absent."""
        url = huggingface_hub.hf_hub_url(self._name, file, revision=self._revision)
        try:
            return huggingface_hub.get_hf_file_metadata(url).commit_hash
        except errors.RepositoryNotFoundError as error:
            self._refuse(error)
        except errors.HfHubHTTPError as error:
            return error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
        except Exception:
            self._refuse(cause)

    def _ask_for(self, file: str) -> bool:
        place: dict[str, Any] = {"revision": self.commit, "cache_dir": self._cache}
        if huggingface_hub.try_to_load_from_cache(self._name, file, **place) is not None:
            return False  # the client has noted its absence
        try:
            huggingface_hub.hf_hub_download(self._name, file, dry_run=True, **place)
        except Exception as error:
            cause = error if hasattr(error, "response") else error.__cause__ or error
            response = getattr(cause, "response", None)
            is_about_the_file = not isinstance(cause, errors.RepositoryNotFoundError)
            if response is not None and response.status_code == 404 and is_about_the_file:
                return False
            self._refuse(cause, file, GO_OFFLINE)
        return True

    def _refuse(self, error: BaseException, file: str | None = None, advice: str = "") -> NoReturn:
        advice = LOG_IN if isinstance(error, errors.RepositoryNotFoundError) else advice
        what = f"the Hub did not give {file} of {self._name}"
        if file is None:
            what = f"{self._name} is not a folder, and the Hub did not give it"
            if not isinstance(error, errors.GatedRepoError | errors.RevisionNotFoundError):
                advice += f" {Downloads(self._cache).hint(self._name)}"
        reason = " ".join(f"{error} {advice}".split())
        raise ValueError(f"{what}: {reason}") from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the progress bars of small files, and the client's warning that no file matched."""
    logger = logging.getLogger(huggingface_hub.snapshot_download.__module__)

    def is_news(record: logging.LogRecord) -> bool:
        return "No files matched" not in record.getMessage()

    logger.addFilter(is_news)
    try:
        with disable_progress_bars():
            yield
    finally:
        logger.removeFilter(is_news)
