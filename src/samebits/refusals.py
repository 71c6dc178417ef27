"""The features that cannot compose, each with its reason. All other features compose."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias


class ModelTraits(NamedTuple):
    """The properties of a model that rule out some features."""

    has_entries: bool = False  # it caches latents, index keys or pools
    has_looped_state: bool = False  # each loop keeps a recurrent state
    has_two_way_prompt: bool = False


PLAIN_MODEL = ModelTraits()
NEEDS_EVERY_LOOP = "each of this model's loops keeps a recurrent state, which needs every position"

# A test of the options and the model, and the reason. A reason may name options in braces.
Refusal: TypeAlias = tuple[Callable[[Any, ModelTraits], object], str]


def exceeds(value: int | None, limit: int | None) -> bool:
    return value is not None and limit is not None and value > limit


OPTIONS: list[Refusal] = [  # of an `EngineConfig`
    (
        lambda c, _: c.weights_memory_bytes and c.map_weights is False,
        "weights_memory_bytes needs map_weights, since experts are read from the prepared file",
    ),
    (
        lambda c, _: c.num_blocks and c.kv_cache_memory_bytes,
        "num_blocks and kv_cache_memory_bytes both set the size of the cache; give one",
    ),
    (
        lambda c, _: c.kv_cache_dir and not c.enable_prefix_caching,
        "kv_cache_dir keeps the prefix cache, so it needs enable_prefix_caching",
    ),
    (
        lambda c, _: exceeds(c.max_num_seqs, c.max_num_batched_tokens),
        "max_num_batched_tokens ({max_num_batched_tokens}) must be at least max_num_seqs "
        "({max_num_seqs}), so that every running sequence can decode in each step",
    ),
    (
        lambda c, _: exceeds(c.long_prefill_token_threshold, c.max_model_len),
        "long_prefill_token_threshold ({long_prefill_token_threshold}) exceeds max_model_len "
        "({max_model_len}), so it could never apply",
    ),
    (
        lambda c, _: exceeds(c.max_long_partial_prefills, c.max_num_partial_prefills),
        "max_long_partial_prefills ({max_long_partial_prefills}) exceeds max_num_partial_prefills "
        "({max_num_partial_prefills}), of which it is a part",
    ),
    (
        lambda c, _: c.runner == "generate" and c.convert in ("embed", "classify"),
        'convert="{convert}" leaves out the head that runner="generate" needs',
    ),
    (
        lambda c, _: (
            c.speculation and c.speculation.method == "quantized" and c.quantization == "int4"
        ),
        'the method "quantized" drafts in 4 bits, so under "int4" it could gain nothing',
    ),
    (
        lambda c, _: c.speculation and c.kv_layout == "shared",
        'kv_layout="shared" computes one position at a time, so speculation could gain nothing',
    ),
    (
        lambda c, _: c.ranks > 1 and (c.map_weights or c.weights_memory_bytes),
        "a prepared file holds whole matrices, so ranks can neither map it nor page it",
    ),
    (
        lambda c, _: c.rank_launcher and c.ranks == 1,
        "rank_launcher needs a tensor_parallel_size or a pipeline_parallel_size above 1",
    ),
    (
        lambda c, _: c.target_step_ms and not c.paced,
        "target_step_ms steers the choice of budget, so it needs max_num_batched_tokens unset and "
        "chunked prefill on",
    ),
    (
        lambda c, _: c.long_prefill_token_threshold and not c.enable_chunked_prefill,
        "long_prefill_token_threshold splits prompts, which enable_chunked_prefill=False forbids",
    ),
    (
        lambda c, _: (
            not c.enable_chunked_prefill and exceeds(c.max_model_len, c.max_num_batched_tokens)
        ),
        "with enable_chunked_prefill=False a prompt must fit in one step, but "
        "max_num_batched_tokens ({max_num_batched_tokens}) is below max_model_len "
        "({max_model_len})",
    ),
    (
        lambda c, model: c.kv_cache_dtype == "int8" and model.has_entries,
        'kv_cache_dtype="int8" holds only keys and values, and this model caches latents or pools',
    ),
    (
        lambda c, model: c.kv_layout == "shared" and model.has_looped_state,
        f'kv_layout="shared" cannot be used, since {NEEDS_EVERY_LOOP}',
    ),
    (
        lambda c, model: (
            model.has_looped_state and c.speculation and c.speculation.method == "self"
        ),
        f'the method "self" drafts with fewer loops, but {NEEDS_EVERY_LOOP}',
    ),
    (
        lambda c, model: c.kv_layout == "shared" and model.has_two_way_prompt,
        'kv_layout="shared" computes one position at a time, but this model\'s prompt attends '
        "both ways",
    ),
]


def refuse_options(config: Any, model: ModelTraits = PLAIN_MODEL) -> None:
    """Raise if an engine's options clash with each other, or with the model."""
    for clashes, reason in OPTIONS:
        if clashes(config, model):
            raise ValueError(reason.format_map(vars(config)))


def refuse_request(params: Any, model: ModelTraits, num_loops: int) -> None:
    """Raise if a request's sampling parameters clash with the model."""
    if model.has_looped_state and exceeds(num_loops, params.max_loops):
        raise ValueError(f"max_loops must be {num_loops}, since {NEEDS_EVERY_LOOP}")
    if model.has_two_way_prompt and params.prompt_logprobs is not None:
        raise ValueError(
            "prompt_logprobs would see ahead, since this model's prompt attends both ways"
        )
