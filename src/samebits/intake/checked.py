"""Checked requests, and the facts about a model that they are checked against.

All are plain data.
"""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import xxhash

from ..chat.formats import ReplyFormat
from ..chat.thinking_budget import ThinkingBudget
from ..chat.tools import Functions
from ..checkpoints.config.pooling import Activation, Modules, Rows
from ..execution.sampler import TokenRules
from ..grammars.rules import Constraint
from ..params import LoRARequest, PoolingTask, SamplingParams
from ..refusals import PLAIN_MODEL, ModelTraits
from ..scheduling.sequence import Tile
from ..util.errors import too_long, too_long_for_memory
from ..version import NUMERICS


@dataclass(frozen=True, kw_only=True)
class PoolingInfo:
    modules: Modules
    rows: Rows
    row_width: int  # of a row that is read
    width: int  # of a pooled result
    labels: tuple[str, ...]  # a classifier's labels
    activation: Activation
    use_activation: bool  # the default
    truncate_prompt_tokens: int | None  # the default
    padding: int | None  # a token that a causal classifier skips at the end
    contrast: tuple[int, int] | None = None  # two columns, whose difference is the only logit

    @property
    def tasks(self) -> list[PoolingTask]:
        """The tasks that the model supports. The first is the default."""
        if not self.labels:
            return ["token_embed"] if self.rows == "all" else ["embed", "token_embed"]
        return ["token_classify"] if self.rows == "all" else ["classify"]


class NamedAdapter(NamedTuple):
    path: str
    digest: bytes


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The facts about a loaded model that requests are checked against."""

    base_fingerprint: str  # without any adapter
    fingerprint_parts: dict[str, Any]  # a digest of each part of that, or the part if it is short
    input_identity: str  # a hash of the tokenizer, chat template and image settings
    vocab: int
    parameters: int
    max_model_len: int
    capacity: int  # the longest sequence that the cache holds; at most max_model_len
    num_loops: int
    has_exit_gate: bool
    eos_ids: frozenset[int]
    generates: bool
    pooling: PoolingInfo
    traits: ModelTraits = PLAIN_MODEL
    defaults: dict[str, Any] = field(default_factory=dict)  # from generation_config.json
    banned: tuple[tuple[int, ...], ...] = ()  # token sequences that the same file forbids
    adapter: bytes | None = None  # the default adapter's digest
    named_adapters: dict[str, NamedAdapter] = field(default_factory=dict)
    updates: tuple[str, ...] = ()  # the update folders that give a fresh load these weights

    @property
    def fingerprint(self) -> str:
        return self.fingerprint_with(self.adapter)

    def fingerprint_with(self, adapter: bytes | None) -> str:
        """The fingerprint of answers under the adapter with this digest."""
        return with_adapter(self.base_fingerprint, adapter) if adapter else self.base_fingerprint

    def adapter_named(self, digest: str | None) -> str | None:
        """A name under which the adapter with this hexadecimal digest is loaded, if it is."""
        named = self.named_adapters.items()
        return next((name for name, adapter in named if adapter.digest.hex() == digest), None)

    def check_length(self, prompt_tokens: int, output_tokens: int, advice: str = "") -> None:
        """Refuse a prompt that leaves no room for so many output tokens."""
        if not prompt_tokens:
            raise ValueError("the prompt is empty")
        length = f"{prompt_tokens}{advice}"
        if prompt_tokens in (self.max_model_len, self.capacity):
            length += ", and at least one more is needed for the output"
        if prompt_tokens + output_tokens > self.max_model_len:
            raise too_long(self.max_model_len, length)
        if prompt_tokens + output_tokens > self.capacity:
            raise too_long_for_memory(self.capacity, f"the prompt has {length}")


@dataclass(frozen=True, kw_only=True)
class CheckedPrompt:
    text: str | None = None
    tokens: list[int]
    tiles: tuple[Tile, ...] = ()
    priority: int = 0
    cache_salt: str | None = None
    adapter: bytes | None = None  # the adapter's digest
    lora_request: LoRARequest | None = None  # only reported back


@dataclass(frozen=True, kw_only=True)
class CheckedParams:
    """Sampling parameters with all prompt-independent work done, so that many prompts can share
    them.
    """

    params: SamplingParams
    rules: TokenRules
    stop_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None  # only compiling it shows whether it can be enforced
    # Predicted tokens: one for each choice, or one for all.
    predictions: "tuple[array[int], ...]" = ()

    @property
    def scores_only(self) -> bool:
        return self.params.max_tokens == 0

    def prediction_for(self, choice: int) -> "array[int] | None":
        return self.predictions[choice % len(self.predictions)] if self.predictions else None

    @property
    def kept_stops(self) -> frozenset[int]:
        """The stop tokens that become part of the text."""
        keeps = self.params.include_stop_str_in_output
        return frozenset(self.params.stop_token_ids or ()) if keeps else frozenset()


@dataclass(frozen=True, kw_only=True)
class Source:
    """The chat turn or the prompt behind a recorded request, which keeps each token's logprob."""

    given: dict[str, Any]  # in JSON's types
    # For a chat: what it takes to parse a reply.
    format: ReplyFormat | None = None
    functions: Functions | None = None
    tags: frozenset[int] = frozenset()


@dataclass(frozen=True, kw_only=True)
class CheckedRequest(CheckedParams, CheckedPrompt):
    """A request that is ready to run.

    Any engine with the same fingerprint gives it the same answer.
    """

    seed: int | None
    noise_key: int
    kept_tokens: frozenset[int] = frozenset()  # special tokens that a parser needs in the text
    opening_phase: str = "answer"  # only a reply that will be split may begin with reasoning
    thinking: ThinkingBudget | None = None
    source: Source | None = None  # set if the request is recorded

    @property
    def choices(self) -> int:
        return self.params.n


@dataclass(frozen=True, kw_only=True)
class CheckedPooling(CheckedPrompt):
    token_types: tuple[int, ...] = ()
    positions: range  # the positions whose rows are read
    rows: Rows
    width: int  # the leading columns that are kept
    contrast: tuple[int, int] | None = None
    activation: Activation

    choices = 1
    constraint = None


Checked: TypeAlias = CheckedRequest | CheckedPooling


def with_adapter(fingerprint: str, digest: bytes) -> str:
    return f"n{NUMERICS}-{xxhash.xxh3_128_hexdigest(fingerprint.encode() + digest)}"
