"""The flags for several models, and the options of each listed model."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...config import EngineConfig
from ...util import checks
from ...util.fields import check_fields, take_fields
from ...util.units import bytes_in, seconds_in
from ...vllm_options.server import SERVER
from ...vllm_options.table import annotations
from ..options import ServerOptions

# The server options that a model may have for itself. The others are the whole server's.
OWN_SERVER_OPTIONS = (
    "served_model_name",
    "max_num_queued_reqs",
    "enable_force_include_usage",
    "trust_request_chat_template",
)
SHARED_ENGINE_OPTIONS = ("record", "record_bytes")


@dataclass(frozen=True, kw_only=True)
class HostingOptions:
    memory: str | None = None
    """Most memory for all loaded models together, as in 8G. Default: 80% of what is free."""
    unload_after: str = "never"
    """How long an idle model stays loaded, as in 10m."""
    models: dict[str, Any] | None = None
    """Each model's name, with its `model` and its own options. This is meant for --config."""

    def __post_init__(self) -> None:
        check_fields(self)
        _ = self.memory_bytes, self.idle_seconds

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else bytes_in("memory", self.memory)

    @property
    def idle_seconds(self) -> float | None:
        is_never = self.unload_after.lower() in ("never", "-1")
        return None if is_never else seconds_in("unload_after", self.unload_after)


class Listed(NamedTuple):
    """A model that may be asked for."""

    model: str
    config: EngineConfig
    options: ServerOptions  # with the model's names
    idle_seconds: float | None = None

    @property
    def names(self) -> list[str]:
        return [*self.options.served_model_name, *self.config.named_adapters()]


def is_named(word: str) -> bool:
    """Whether a command line's word is NAME=MODEL, and not a path such as runs/lr=0.1."""
    paths = (word, word.rpartition(":")[0])  # a folder of GGUF files may have a type after it
    return "=" in word and not any(os.path.exists(os.path.expanduser(x)) for x in paths)


def list_models(
    words: tuple[str, ...], config: EngineConfig, options: ServerOptions, hosting: HostingOptions
) -> list[Listed]:
    """The models of the command line and of `models`. A model's own options overrule the rest."""
    entries: list[tuple[str, Any]] = [*(hosting.models or {}).items()]
    for word in words:
        name, _, model = word.partition("=") if is_named(word) else (word, "", word)
        entries.append((name, model))
    if len(entries) > 1 and (options.served_model_name or config.trace_file):
        flag = "--served-model-name" if options.served_model_name else "--trace-file"
        raise ValueError(f"{flag} cannot be shared by several models; give it under `models`")
    listed = []
    for name, entry in entries:
        try:
            listed.append(_read_entry(name, entry, config, options, hosting))
        except ValueError as error:
            raise ValueError(f"for the model {name!r}: {error}") from None
    [(name, count)] = Counter(name for x in listed for name in x.names).most_common(1)
    if count > 1:
        raise ValueError(f"the name {name!r} is given to more than one model or adapter")
    return listed


def _read_entry(
    name: str, entry: Any, config: EngineConfig, options: ServerOptions, hosting: HostingOptions
) -> Listed:
    entry = entry if isinstance(entry, Mapping) else {"model": entry}
    given = {str(key).lstrip("-").replace("-", "_"): x for key, x in entry.items()}
    if not name or not isinstance(model := given.pop("model", None), str) or not model:
        checks.refuse("each model", "NAME=MODEL, or a name with the key `model`", entry)
    shared = {*annotations(ServerOptions), *SHARED_ENGINE_OPTIONS, "memory", "models"}
    if misplaced := given.keys() & shared - set(OWN_SERVER_OPTIONS):
        raise ValueError(f"{min(misplaced)} is an option of the whole server, not of one model")
    if (idle := given.pop("unload_after", None)) is not None:
        hosting = replace(hosting, unload_after=str(idle))
    given = SERVER.sift(given, annotations(ServerOptions) | annotations(EngineConfig))
    options = replace(options, **take_fields(ServerOptions, given))
    config = replace(config, **take_fields(EngineConfig, given))
    names = options.served_model_name
    names = list(dict.fromkeys([name, *names])) if name != model or not names else names
    return Listed(model, config, replace(options, served_model_name=names), hosting.idle_seconds)
