"""Engine options and sampling fields as flags."""

import json
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from cyclopts import Group, Parameter, Token

import samebits

from ..config import EngineConfig
from ..params import SamplingParams, StructuredOutputsParams, with_defaults

if TYPE_CHECKING:
    from ..llm import LLM


def json_flag(build: Callable[[dict[str, Any]], Any]) -> Parameter:
    def convert(_: Any, tokens: abc.Sequence[Token]) -> Any:
        if not isinstance(value := json.loads(tokens[0].value), dict):
            raise ValueError("expected a JSON object")
        return build(value)

    return Parameter(converter=convert, accepts_keys=False, metavar="JSON")


ModelName: TypeAlias = Annotated[
    str,
    Parameter(
        help="A Hub id, a folder or a GGUF file; or give --model. --config FILE.yaml may hold it "
        "and any flags. Most of vLLM's flags are accepted too."
    ),
]


ModelNames: TypeAlias = Annotated[tuple[str, ...], Parameter(consume_multiple=True, negative=())]


@dataclass(frozen=True, kw_only=True)
class GivenConfig(EngineConfig):
    """The engine options, with converters where cyclopts would misread a flag."""

    default_chat_template_kwargs: Annotated[Any, json_flag(dict)] = None
    hf_overrides: Annotated[Any, json_flag(dict)] = None
    override_generation_config: Annotated[Any, json_flag(dict)] = None
    lora_modules: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None
    pooler_config: Annotated[Any, json_flag(dict)] = None
    limit_mm_per_prompt: Annotated[Any, json_flag(dict)] = None
    mm_processor_kwargs: Annotated[Any, json_flag(dict)] = None


@dataclass(frozen=True, kw_only=True)
class ConfigBesideSampling(GivenConfig):
    seed: Annotated[None, Parameter(parse=False)] = None  # --seed is the request's


ENGINE_GROUP = Parameter(
    name="*", group=Group("Engine", sort_key=3), negative_iterable=(), negative_none=()
)
EngineFlags: TypeAlias = Annotated[GivenConfig | None, ENGINE_GROUP]
EngineFlagsBesideSampling: TypeAlias = Annotated[ConfigBesideSampling | None, ENGINE_GROUP]


@dataclass(kw_only=True)
class GivenParams(SamplingParams):
    """Sampling flags that remember which were given, so that the checkpoint can decide
    the others.
    """

    max_tokens: int | None = 512
    """Most tokens in an answer."""
    logit_bias: Annotated[Any, json_flag(lambda x: {int(key): x[key] for key in x})] = None
    """Added to the logits of these tokens, as in '{"198": -5}'."""
    structured_outputs: Annotated[Any, json_flag(lambda x: StructuredOutputsParams(**x))] = None
    """The output's form, as in '{"choice": ["yes", "no"]}'; or json, regex or json_object."""
    output_kind: Annotated[int, Parameter(parse=False)] = 0

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["given"] = given
        return self


SamplingFlags: TypeAlias = Annotated[
    GivenParams | None,
    Parameter(name="*", group=Group("Sampling", sort_key=1), negative_iterable=()),
]


def engine_config(flags: EngineConfig | None) -> EngineConfig:
    """The flags as a plain `EngineConfig`, which another process can unpickle without importing the
    CLI.
    """
    return EngineConfig(**vars(flags) if flags else {})


def open_llm(model: str, flags: EngineConfig | None, **defaults: Any) -> "LLM":
    given = {name: x for name, x in vars(engine_config(flags)).items() if x is not None}
    return samebits.LLM(model, **defaults | given)


def given_sampling(flags: GivenParams | None) -> dict[str, Any]:
    return vars(flags)["given"] if flags else {}


def sampling_params(llm: "LLM", flags: GivenParams | None) -> SamplingParams:
    defaults: dict[str, Any] = {"max_tokens": GivenParams.max_tokens}
    defaults |= llm.engine.info.defaults
    return SamplingParams(**with_defaults(defaults, given_sampling(flags)))
