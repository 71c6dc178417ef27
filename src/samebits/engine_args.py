"""A model and its options as one value, for scripts that take them from their own command line."""

import argparse
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from .config import EngineConfig
from .util.fields import from_text
from .vllm_options.engine import ENGINE
from .vllm_options.server import SHORT_FLAGS
from .vllm_options.table import also_takes, annotations


@also_takes(ENGINE)
@dataclass(frozen=True)
class EngineArgs(EngineConfig):
    model: str

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add the engine's flags to a parser, for `LLM(**vars(parser.parse_args()))`. vLLM's own
        flags stay out of the help.
        """
        group = parser.add_argument_group("Engine", "`samebits serve --help` describes these.")
        group.add_argument("--model")
        defaults = {name: getattr(EngineConfig, name) for name in annotations(EngineConfig)}
        for name, sample in (ENGINE.samples | defaults).items():
            flags = [f"--{name.replace('_', '-')}"]
            flags += [short for short, x in SHORT_FLAGS.items() if x == name and len(short) > 2]
            how: dict[str, Any] = {} if name in defaults else {"help": argparse.SUPPRESS}
            if isinstance(sample, bool) or annotations(EngineConfig).get(name) == bool | None:
                how["action"] = argparse.BooleanOptionalAction
            elif isinstance(sample, list):
                how["nargs"] = "+"
            elif name in defaults:
                how["type"] = partial(from_text, EngineConfig, name)
            group.add_argument(*flags, **how)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Read the engine's arguments from parsed flags, leaving out the script's own."""
        known = annotations(cls) | ENGINE.samples
        return cls(**{name: x for name, x in vars(args).items() if name in known})


class AsyncEngineArgs(EngineArgs):
    """The same options, for `AsyncLLM.from_engine_args`."""
