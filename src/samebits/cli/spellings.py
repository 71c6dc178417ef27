"""Reads a command line and its --config file as vLLM would, and writes it again in plain flags."""

import json
import re
from collections import deque
from pathlib import Path
from typing import Any

from cyclopts import App

from ..config import SpeculativeConfig
from ..util import checks
from ..util.fields import decoded
from ..vllm_options import other_engines
from ..vllm_options.engine import SPECULATION
from ..vllm_options.server import SERVER, SHORT_FLAGS
from ..vllm_options.table import KeywordError, annotations
from .config_file import read_config

FLAG = re.compile(r"--?[A-Za-z]")  # so a negative number is a value


def plain_arguments(app: App, words: list[str]) -> list[str]:
    """Rewrite a command line in plain flags. Commands that load no model are left alone."""
    commands, apps, rest = app.parse_commands(words)
    command = apps[-1]
    if not commands and words and (advice := other_engines.COMMANDS.get(words[0])):
        raise ValueError(f"there is no command {words[0]}; {advice}")
    if "engine" not in getattr(command.default_command, "__annotations__", ()):
        return words
    end = rest.index("--") if "--" in rest else len(rest)
    for word in rest[:end]:
        if (flag := word.partition("=")[0]) in (*command.help_flags, *command.version_flags):
            return [*commands, flag]

    reader = FlagReader(command)
    given, positional = reader.read(rest[:end])
    positional += rest[end + 1 :]
    is_positional = "model" not in reader.own
    if is_positional and len(positional) >= reader.positions and "model" in given:
        raise ValueError(f"the model is given twice: as {positional[0]}, and with --model")
    if "config" in given:
        given = reader.collect(read_config(Path(given.pop("config")))) | given
    if is_positional and (model := given.pop("model", None)) and len(positional) < reader.positions:
        positional.insert(0, model)

    try:
        given = SERVER.sift(given, {"model": str, "config": str} | reader.own, reader.as_typed)
    except KeywordError as error:
        raise ValueError(f"{error}\n`samebits {commands[0]} --help` lists the options.") from None
    if isinstance(keys := decoded(given.get("speculative_config")), dict):
        given["speculative_config"] = SPECULATION.sift(keys, annotations(SpeculativeConfig))
    flags = [
        f"{_spell(name)}={x if isinstance(x, str) else json.dumps(x, default=str)}"
        for name, value in given.items()
        for x in (value if isinstance(value, list) else [value])
    ]
    return [*commands, *flags, "--", *positional]


class FlagReader:
    """Reads a command's own flags and vLLM's. It knows which are switches and which take lists."""

    def __init__(self, command: App) -> None:
        samples = SERVER.samples
        self._switches = {name for name, x in samples.items() if isinstance(x, bool)}
        # A greedy flag takes every word up to the next flag, or a JSON list.
        self._greedy = {name for name, x in samples.items() if isinstance(x, list)}
        self._repeatable, self._short = set(self._greedy), dict(SHORT_FLAGS)
        self.own: dict[str, Any] = {}
        self.positions = 0
        self._typed: dict[str, str] = {}  # flags with one hyphen, by name
        for argument in command.assemble_argument_collection():
            if argument.name == "*":
                continue
            if not argument.name.startswith("-"):
                self.positions += 1
                continue
            name = _name(argument.name)
            self.own[name] = argument.hint
            is_list = argument.token_count()[1]
            for names, belongs in (
                (self._switches, argument.is_flag() or argument.hint == bool | None),
                (self._greedy, is_list and argument.parameter.consume_multiple),
                (self._repeatable, is_list),
            ):
                (names.add if belongs else names.discard)(name)
            self._short |= {x: name for x in (*argument.names, f"-{name}") if len(x) == 2}
        self._known = samples.keys() | self.own.keys()

    def read(self, words: list[str]) -> tuple[dict[str, Any], list[str]]:
        """The options, and the positional arguments."""
        coming, positional = deque(words), []
        pairs: list[tuple[str, Any]] = []
        while coming:
            if not FLAG.match(word := coming.popleft()):
                positional.append(word)
                continue
            flag, equals, attached = self._lengthen(word).partition("=")
            name, _ = self._resolve(flag)
            if not flag.startswith("--"):
                self._typed[name] = flag
            values = [attached] if equals else []
            if name in self._switches:
                values = values or ["true"]
            while coming and not FLAG.match(coming[0]) and (not values or name in self._greedy):
                values.append(coming.popleft())
            if not values and name in self._known | {"model", "config"}:
                raise ValueError(f"{flag} needs a value")
            pairs += [(flag, value) for value in values or [""]]
        return self.collect(pairs), positional

    def as_typed(self, name: str) -> str:
        return self._typed.get(name, _spell(name))

    def collect(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Merge flags into options.

        Lists add up, dotted flags make a dict, and otherwise the last value wins.
        """
        given: dict[str, Any] = {}
        for flag, value in pairs:
            name, negated = self._resolve(flag)
            if name in self._switches:
                value = _truth(flag, value) != negated
            if name in self._repeatable:
                listed = decoded(value) if name in self._greedy else value
                given.setdefault(name, []).extend(listed if isinstance(listed, list) else [value])
            elif "." in name:
                _nest(given, name.split("."), decoded(value))
            elif name in ("model", "config"):
                given[name] = checks.text(name, value)
            elif name in self.own and isinstance(value, list):
                checks.refuse(flag, "one value", value)
            else:
                given[name] = value
        return given

    def _lengthen(self, word: str) -> str:
        """The long form of a short flag, which may have keys after it (-cc.mode=3) or a value
        (-O3).
        """
        short = re.split(r"[.=]", word)[0]
        if short in self._short:
            return _spell(self._short[short]) + word.removeprefix(short)
        if word[:2] in ("-O", "-i", "-o") and word[:2] in self._short:
            return f"{_spell(self._short[word[:2]])}={word[2:]}"
        return word

    def _resolve(self, flag: str) -> tuple[str, bool]:
        """A flag's option name, and whether the flag negates that option."""
        name = _name(flag)
        if name not in self._known:
            for prefix, other in {"no_": "", "disable_": "enable_", "enable_": "disable_"}.items():
                if (opposite := re.sub(rf"\b{prefix}", other, name)) in self._switches:
                    return opposite, True
        return name, False


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def _truth(flag: str, value: Any) -> bool:
    from pydantic import TypeAdapter

    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        checks.refuse(flag, "true or false", value)


def _nest(inner: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        inner[key] = inner = decoded(inner.get(key, {}))
        if not isinstance(inner, dict):
            checks.refuse(f"{key}, to have the key {keys[-1]},", "a JSON object", inner)
    inner[keys[-1]] = value
