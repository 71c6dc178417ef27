"""Engine options and sampling fields as flags."""

import json
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from cyclopts import Parameter, Token

import samebits

from ..config import EngineConfig
from ..params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from ..llm import LLM


def _json_flag(build: Callable[[dict[str, Any]], Any]) -> Parameter:
    def convert(_: Any, tokens: abc.Sequence[Token]) -> Any:
        if not isinstance(value := json.loads(tokens[0].value), dict):
            raise ValueError("expected a JSON object")
        return build(value)

    return Parameter(converter=convert, accepts_keys=False, metavar="JSON")


ModelName: TypeAlias = Annotated[str, Parameter(help="A Hub id or a folder.")]
EngineFlags: TypeAlias = Annotated[
    EngineConfig | None, Parameter(name="*", group="Engine", negative_iterable=(), negative_none=())
]


@dataclass(kw_only=True)
class GivenParams(SamplingParams):
    """Remembers which flags were given, so that the checkpoint can decide the others."""

    max_tokens: int | None = 512
    """Most tokens in an answer."""
    logit_bias: Annotated[Any, _json_flag(lambda x: {int(key): x[key] for key in x})] = None
    """Added to the logits of these tokens, as in '{"198": -5}'."""
    structured_outputs: Annotated[Any, _json_flag(lambda x: StructuredOutputsParams(**x))] = None
    """The output's form, as in '{"choice": ["yes", "no"]}'; or json, regex or json_object."""

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["given"] = given
        return self


SamplingFlags: TypeAlias = Annotated[
    GivenParams | None, Parameter(name="*", group="Sampling", negative_iterable=())
]


def open_llm(model: str, flags: EngineConfig | None, **defaults: Any) -> "LLM":
    given = {name: x for name, x in vars(flags or EngineConfig()).items() if x is not None}
    return samebits.LLM(model, **defaults | given)


def sampling_params(llm: "LLM", flags: GivenParams | None) -> SamplingParams:
    defaults: dict[str, Any] = {"max_tokens": GivenParams.max_tokens}
    defaults |= llm.engine.info.defaults
    return SamplingParams(**defaults | (vars(flags)["given"] if flags else {}))
