"""The YAML file of flags that --config names."""

from pathlib import Path
from typing import Any

from ..util.files import read_text


def read_config(path: Path) -> list[tuple[str, Any]]:
    """Each flag and its value. Numbers stay as typed: YAML would make 83 of the API key 0123."""
    import yaml  # `--help` should not wait for it

    text = read_text(path)
    try:
        values, typed = yaml.safe_load(text), yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values := {} if values is None else values, dict):
        raise ValueError(f"{path} must hold a flag on each line, as in `max-model-len: 8k`")
    if blank := [flag for flag, x in values.items() if x is None and typed.get(flag) == ""]:
        raise ValueError(f"{path} has no value for {blank[0]}; write null for the default")
    return [
        (str(flag), value if isinstance(value, dict) else typed.get(flag, value))
        for flag, value in values.items()
        if value is not None
    ]
