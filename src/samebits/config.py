"""Every engine option, once. `LLM`'s keywords and the command line are derived from this."""

import difflib
import logging
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from . import checks

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    revision: str | None = None
    """Branch, tag or commit of a Hub model."""
    max_model_len: int | None = None
    """Most tokens in a prompt plus its output. Default: what the model and the cache allow."""
    load_format: Literal["auto", "dummy"] = "auto"
    """`dummy` makes seeded weights from config.json alone."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute."""
    threads: int | None = None
    """CPU threads. Default: the affinity mask or the cgroup quota, whichever is smaller."""

    num_loops: int | None = None
    """Depth of a looped model, for prompts and outputs. Default: the checkpoint's."""
    kv_layout: Literal["last_exited", "shared"] = "last_exited"
    """`last_exited` keeps keys and values for every loop; `shared` keeps one set for all."""
    initial_state: Literal["noise", "zeros"] = "noise"
    """What Huginn's recurrent state starts from."""

    block_size: int = 16
    """Tokens in a cache block: a power of two from 2 to 256."""
    num_blocks: int | None = None
    """Usable cache blocks."""
    kv_cache_memory_bytes: int | None = None
    """Size of the cache. Default: half of the memory that the weights leave."""
    kv_cache_dtype: Literal["auto", "float32"] = "auto"
    """`auto` is float16."""
    enable_prefix_caching: bool = True
    """Reuse the cache blocks of earlier requests that began alike."""

    max_num_batched_tokens: int | None = None
    """Tokens in one step. Default: chosen for each step from measured costs."""
    max_num_seqs: int | None = None
    """Sequences that run at once. Default: 128, or the token budget if that is smaller."""
    long_prefill_token_threshold: int = 0
    """Most tokens of one sequence in one step; 0 is no limit."""
    enable_chunked_prefill: bool = True
    """Split prompts across steps."""
    watermark: float = 0.0
    """Share of the cache that admission leaves free for running sequences to grow into."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """Under `priority`, lower values run first and displace higher ones."""
    preemption_mode: Literal["recompute", "swap"] = "recompute"
    """Whether a preempted sequence's cache is computed again or saved."""
    swap_space: float = 4.0
    """GiB for saved caches. When it is full, preemption falls back to recompute."""
    target_step_ms: float | None = None
    """Step time to aim at while anything decodes. Default: 100, or three decode steps if longer."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if get_origin(field.type) is Literal:
                checks.one_of(name, value, get_args(field.type))
            elif field.type is bool:
                checks.flag(name, value)
            elif field.type is float:
                checks.real(name, value, 0)
            elif field.type is int or (field.type == int | None and value is not None):
                least = 0 if field.default == 0 else 1
                object.__setattr__(self, name, checks.integer(name, value, least))
            elif field.type == float | None and value is not None:
                checks.positive(name, value)
            elif field.type == str | None and value is not None:
                checks.text(name, value)
        checks.one_of("block_size", self.block_size, [2**power for power in range(1, 9)])
        checks.integer("threads", self.threads or 1, 1, 1024)
        if self.watermark >= 1:
            checks.refuse("watermark", "below 1", self.watermark)
        for clashes, reason in REFUSED:
            if clashes(self):
                raise ValueError(reason.format_map(vars(self)))
        budget, seqs, length = self.max_num_batched_tokens, self.max_num_seqs, self.max_model_len
        if budget and seqs and length and budget > seqs * length:
            log.warning("max_num_batched_tokens exceeds max_num_seqs * max_model_len")

    @property
    def paced(self) -> bool:
        return self.enable_chunked_prefill and self.max_num_batched_tokens is None

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "EngineConfig":
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                hints = [f"; did you mean {x}?" for x in difflib.get_close_matches(name, known, 1)]
                raise ValueError(f"unknown engine option {name}{''.join(hints)}")
        return cls(**options)


def _exceeds(value: int | None, limit: int | None) -> bool:
    return value is not None and limit is not None and value > limit


REFUSED: list[tuple[Callable[[EngineConfig], object], str]] = [
    (
        lambda c: c.num_blocks and c.kv_cache_memory_bytes,
        "num_blocks and kv_cache_memory_bytes both set the size of the cache; give one",
    ),
    (
        lambda c: _exceeds(c.max_num_seqs, c.max_num_batched_tokens),
        "max_num_batched_tokens ({max_num_batched_tokens}) must be at least max_num_seqs "
        "({max_num_seqs}), so that every running sequence can decode in each step",
    ),
    (
        lambda c: _exceeds(c.long_prefill_token_threshold, c.max_model_len),
        "long_prefill_token_threshold ({long_prefill_token_threshold}) exceeds max_model_len "
        "({max_model_len}), so it could never apply",
    ),
    (
        lambda c: c.target_step_ms and not c.paced,
        "target_step_ms steers the choice of budget, so it needs max_num_batched_tokens unset and "
        "chunked prefill on",
    ),
    (
        lambda c: c.long_prefill_token_threshold and not c.enable_chunked_prefill,
        "long_prefill_token_threshold splits prompts, which enable_chunked_prefill=False forbids",
    ),
    (
        lambda c: (
            not c.enable_chunked_prefill and _exceeds(c.max_model_len, c.max_num_batched_tokens)
        ),
        "with enable_chunked_prefill=False a prompt must fit in one step, but "
        "max_num_batched_tokens ({max_num_batched_tokens}) is below max_model_len "
        "({max_model_len})",
    ),
]
