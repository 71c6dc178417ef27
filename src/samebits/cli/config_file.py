"""The YAML file of flags that --config names."""

import re
from pathlib import Path
from typing import Any

from ..util.files import read_text


def read_config(path: Path) -> list[tuple[str, Any]]:
    """Each flag in the file, with its value.

    Only mappings get YAML's types, since YAML would read the API key 0123 as 83.
    """
    import yaml  # `--help` should not wait for it

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """A YAML loader that also reads 1e6 as a number, as JSON does."""

    exponent = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, None)

    text = read_text(path)
    try:
        values, written = yaml.load(text, Loader), yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise ValueError(f"{path} must hold a flag on each line, as in `max-model-len: 8k`")
    pairs = []
    for flag, value in (values or {}).items():
        if value is not None:
            pairs.append(
                (str(flag), value if isinstance(value, dict) else written.get(flag, value))
            )
        elif written.get(flag) == "":  # as a template leaves it when a secret is missing
            raise ValueError(f"{path} has no value for {flag}; write null for the default")
    return pairs
