"""The models in the Hub client's cache, which other programs share."""

import difflib
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from .gguf.parts import names_of_type, parts_of

EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = (".safetensors", ".bin", ".gguf")


class Download(NamedTuple):
    """A repository, or one GGUF model in it, under the name that loads it."""

    name: str
    files: frozenset[CachedFileInfo]  # of every revision

    @property
    def bytes(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    @property
    def has_weights(self) -> bool:
        return any(file.file_name.endswith(WEIGHTS) for file in self.files)

    @property
    def sources(self) -> set[str]:
        """The real paths of its files and their folders, by which prepared files know a model."""
        paths = (path for file in self.files for path in (file.file_path, file.file_path.parent))
        return {str(path.resolve()) for path in paths}

    @property
    def downloaded(self) -> float:
        """The Unix time at which the latest file arrived."""
        return max(file.blob_last_modified for file in self.files)


class Downloads:
    def __init__(self, folder: str | None = None) -> None:
        try:
            self._cache = scan_cache_dir(folder)
        except CacheNotFound:
            self._cache = HFCacheInfo(0, frozenset(), frozenset(), [])
        self._repositories = {x.repo_id: x for x in self._cache.repos if x.repo_type == "model"}

    def all(self) -> list[Download]:
        found = (x for repository in self._repositories.values() for x in _downloads_in(repository))
        return sorted(found, key=lambda download: download.name.lower())

    def find(self, name: str) -> Download:
        """A whole repository, or a GGUF model named as REPO/FILE.gguf or REPO:TYPE."""
        if repository := self._repositories.get(name):
            return Download(name, frozenset(x for r in repository.revisions for x in r.files))
        known = {download.name: download for download in self.all()}
        repository_name, _, ending = name.rpartition(":")
        files = [x for x in known if x.startswith(f"{repository_name}/")]
        for spelling in (name, f"{repository_name}/{ending}"):
            if download := known.get(parts_of(spelling)[0]):
                return download
        if len(typed := names_of_type(files, ending)) == 1:
            return known[typed[0]]
        raise ValueError(f"{name} is not downloaded. {self.hint(name)}")

    def remove(self, name: str) -> int:
        """Delete what `find` finds, and return how many bytes that frees."""
        if repository := self._repositories.get(name):
            # A copy of a repository has the same commits, so the client must see only this one.
            alone = replace(self._cache, repos=frozenset([repository]))
            deletion = alone.delete_revisions(*(x.commit_hash for x in repository.revisions))
            deletion = replace(deletion, repos=frozenset([repository.repo_path]))
        else:
            deletion = self._cache.delete_files(*self.find(name).files)
        deletion.execute()
        return deletion.expected_freed_size

    def hint(self, name: str) -> str:
        """A sentence for somebody who has given a wrong name."""
        names = {x.name.lower(): x.name for x in self.all() if x.has_weights}
        names |= {key.rpartition("/")[2]: x for key, x in names.items()}
        if close := difflib.get_close_matches(name.lower(), names, 1, cutoff=0.7):
            return f"Did you mean {names[close[0]]}?"
        return f"A Hub id looks like {EXAMPLE}, and `samebits list` shows those that are here."


def _downloads_in(repository: CachedRepoInfo) -> list[Download]:
    groups = defaultdict[str, set[CachedFileInfo]](set)
    for revision in repository.revisions:
        for file in revision.files:
            path = str(file.file_path.relative_to(revision.snapshot_path))
            own = f"/{parts_of(path)[0]}" if path.endswith(".gguf") else ""
            groups[repository.repo_id + own].add(file)
    return [Download(name, frozenset(files)) for name, files in groups.items()]
