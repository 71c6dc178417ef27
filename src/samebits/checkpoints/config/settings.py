"""Typed access to config.json, and to files like it."""

import json
from typing import Any, NoReturn

from ...util import checks


class Settings:
    """A JSON object with checked getters.

    A null counts as absent, and a setting without a default is required.
    """

    def __init__(self, values: dict[str, Any], prefix: str = "", file: str = "config.json") -> None:
        self.values, self._prefix, self._file = values, prefix, file

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        return checks.integer(self._label(name), self._required(name, default), least, 2**31 - 1)

    def divisor(self, name: str, of: int) -> int:
        if of % self.size(name):
            checks.refuse(self._label(name), f"a divisor of {of}", self.get(name))
        return self.size(name)

    def optional_size(self, name: str) -> int | None:
        return self.size(name) if self.get(name) else None

    def sizes(self, name: str) -> list[int]:
        label = self._label(name)
        return [checks.integer(label, x, 0) for x in checks.items(label, self.get(name, []))]

    def number(self, name: str, default: float | None = None) -> float:
        return checks.positive(self._label(name), self._required(name, default))

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if self.get(name) else None

    def one_each(self, name: str, count: int, default: list[Any] | None = None) -> list[Any]:
        """A list setting with one entry for each of `count` layers or dimensions.

        Extra entries are dropped.
        """
        values = self._required(name, default)
        if not isinstance(values, list) or len(values) < count:
            checks.refuse(self._label(name), f"a list of {count} entries", values)
        return values[:count]

    def flag(self, name: str, default: bool = False) -> bool:
        return checks.flag(self._label(name), self.get(name, default))

    def section(self, name: str) -> "Settings":
        if not isinstance(self.get(name, {}), dict):
            checks.refuse(self._label(name), "an object", self.get(name))
        return Settings(self.get(name, {}), f"{self._prefix}{name}.", self._file)

    def with_defaults(self, **defaults: Any) -> "Settings":
        """A copy with these values for absent keys. A key that is null stays null."""
        return Settings(defaults | self.values, self._prefix, self._file)

    def with_values(self, **values: Any) -> "Settings":
        return Settings(self.values | values, self._prefix, self._file)

    def with_aliases(self, **aliases: str) -> "Settings":
        """A copy in which each key has the value of its alias, if that is given."""
        given = {key: self.get(alias) for key, alias in aliases.items() if alias in self.values}
        return self.with_values(**given)

    def without(self, *names: str) -> "Settings":
        kept = {key: x for key, x in self.values.items() if key not in names}
        return Settings(kept, self._prefix, self._file)

    def require(self, **implemented: Any) -> None:
        """Refuse any other value of these settings."""
        for name, value in implemented.items():
            if self.get(name, value) != value:
                self.refuse(name, f"; only {json.dumps(value)} is")

    def forbid(self, *names: str) -> None:
        """Refuse these settings unless they are off or empty."""
        for name in names:
            if self.get(name):
                self.refuse(name)

    def refuse(self, name: str, hint: str = "") -> NoReturn:
        value = json.dumps(self.get(name))[:200]
        raise ValueError(f"{self._label(name)} is {value}, which is not implemented{hint}")

    def _required(self, name: str, default: Any) -> Any:
        if self.get(name, default) is None:
            raise ValueError(f"{self._label(name)} is missing")
        return self.get(name, default)

    def _label(self, name: str) -> str:
        return f"{self._prefix}{name} in {self._file}"


def override(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The config with top-level keys replaced.

    In a multimodal config they reach the text model too.
    """
    try:
        values = json.loads(json.dumps(values))
    except (TypeError, ValueError):
        checks.refuse("hf_overrides", "JSON data", values)
    if values and (text := Settings(config).section("text_config").values):
        text_values = {
            key: x for key, x in values.items() if key not in ("model_type", "text_config")
        }
        text_values |= Settings(values).section("text_config").values
        return config | values | {"text_config": override(text, text_values)}
    if values.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
        config = _make_way_for_rope(config, values)
    return config | values


def _make_way_for_rope(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The config without the RoPE settings that an override replaces.

    RoPE has two layouts, and either can override either. The older one describes full attention.
    """
    newer = Settings(config).section("rope_parameters").values
    others = {}
    if full := Settings(newer).section("full_attention").values:
        newer, others = full, newer
    rope = dict(Settings(config).section("rope_scaling").values or newer)
    theta = rope.pop("rope_theta", newer.get("rope_theta", config.get("rope_theta")))
    kept = None if "rope_scaling" in values else rope
    if others:
        kept = others | {"full_attention": kept}
    return config | {"rope_theta": theta, "rope_scaling": None, "rope_parameters": kept}
