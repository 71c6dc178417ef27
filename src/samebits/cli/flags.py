"""Engine options and sampling fields as flags."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeAlias

from cyclopts import Parameter, Token

from ..config import EngineConfig
from ..llm import LLM
from ..params import SamplingParams


def _parse_json(_: Any, tokens: Sequence[Token]) -> Any:
    return json.loads(tokens[0].value)


def _parse_biases(hint: Any, tokens: Sequence[Token]) -> Any:
    biases = _parse_json(hint, tokens)
    return {int(token): x for token, x in biases.items()} if isinstance(biases, dict) else biases


ModelName: TypeAlias = Annotated[str, Parameter(help="A Hub id or a folder.")]
EngineFlags: TypeAlias = Annotated[
    EngineConfig | None, Parameter(name="*", group="Engine", negative_iterable=(), negative_none=())
]


@dataclass(kw_only=True)
class GivenParams(SamplingParams):
    """Remembers which flags were given, so that the checkpoint can decide the others."""

    max_tokens: int | None = 512
    """Most tokens in an answer."""
    logit_bias: Annotated[
        Any, Parameter(converter=_parse_biases, accepts_keys=False, metavar="JSON")
    ] = None
    """Added to the logits of these tokens, as in '{"198": -5}'."""

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["given"] = given
        return self


SamplingFlags: TypeAlias = Annotated[
    GivenParams | None, Parameter(name="*", group="Sampling", negative_iterable=())
]


def open_llm(model: str, flags: EngineConfig | None, **defaults: Any) -> LLM:
    given = {name: x for name, x in vars(flags or EngineConfig()).items() if x is not None}
    return LLM(model, **defaults | given)


def sampling_params(llm: LLM, flags: GivenParams | None) -> SamplingParams:
    defaults: dict[str, Any] = {"max_tokens": GivenParams.max_tokens}
    defaults |= llm.engine._loaded.info.defaults
    return SamplingParams(**defaults | (vars(flags)["given"] if flags else {}))
