"""Divides the cache's memory among its groups, and finds the longest sequence that fits."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from ..backends.base import Backend
from ..config import MAX_PACED_TOKENS, EngineConfig
from ..execution.runner import Runner
from ..scheduling.cache.kinds import Window, most_held
from ..scheduling.cache.states import SHORTEST_INTERVAL, SLOTS_PER_SEQUENCE, StateGroup
from ..util.integers import ceil_div

log = logging.getLogger(__name__)

WORKING_MEMORY = 256 << 20  # bytes left for activations, logits and Python
SLOTS_AT_REST = 128  # state slots for requests that have ended


class CacheSize(NamedTuple):
    num_blocks: dict[Window, int]  # the full-attention group comes first, if there is one
    num_slots: int  # for recurrent states
    max_model_len: int
    capacity: int  # the longest sequence that fits


def working_memory(config: EngineConfig) -> int:
    return WORKING_MEMORY * max((config.max_num_batched_tokens or 0) // MAX_PACED_TOKENS, 1)


def size_cache(
    config: EngineConfig,
    block_bytes: Mapping[Window, int],
    slot_bytes: int,
    longest: int,
    backend: Backend,
) -> CacheSize:
    """The cache for sequences of up to `longest` tokens.

    A cache size in the options lowers an unset max_model_len. Free memory never does, since the
    fingerprint must not follow the machine: it only lowers the capacity.
    """
    windows = sorted(block_bytes, key=lambda window: window or 0)
    needed = {window: _blocks_for_one(config, window, longest) for window in windows}
    least = _bytes(needed, block_bytes)
    memory = _memory(config, block_bytes, slot_bytes, least, longest, backend)
    num_slots = _count_slots(config, block_bytes, slot_bytes, memory, least) if slot_bytes else 0
    memory -= num_slots * slot_bytes
    num_blocks = dict.fromkeys(windows, memory // sum(block_bytes.values()))
    if not all(num_blocks.values()):
        raise ValueError(
            f"the memory for the cache does not hold one block of {sum(block_bytes.values())} bytes"
        )
    if not config.num_blocks and None in block_bytes:
        _favour_length(config, num_blocks, block_bytes, needed, memory)

    held = longest
    if short := [count for window, count in num_blocks.items() if count < needed[window]]:
        held = min(short) * config.block_size
        if config.max_model_len:
            raise ValueError(
                f"max_model_len is {longest}, but the cache holds only {held} tokens; lower it, "
                "or raise num_blocks or kv_cache_memory_bytes"
            )
        if config.num_blocks or config.kv_cache_memory_bytes:
            message = "max_model_len is lowered from %d to %d, which the cache holds"
            log.warning(message, longest, held)
            longest = held
        else:
            log.warning("Free memory holds sequences of %d tokens; longer ones get an error", held)
    tokens, size = num_blocks[windows[0]] * config.block_size, _bytes(num_blocks, block_bytes)
    taken = ", which it takes only as it fills" if backend.allocates_lazily else ""
    log.info("The cache holds %d tokens (%.2f GiB%s)", tokens, size / 2**30, taken)
    if num_slots:
        _announce_states(config, num_slots, slot_bytes)
    return CacheSize(num_blocks, num_slots, longest, held)


def state_group(runner: Runner, num_slots: int) -> StateGroup | None:
    trace, block_size = runner.trace, runner.config.block_size
    if not trace.state_size:
        return None
    state_tokens = block_size * trace.state_bytes / trace.block_bytes(runner.backend).total()
    return StateGroup(num_slots, block_size, state_tokens)


def _blocks_for_one(config: EngineConfig, window: Window, longest: int) -> int:
    whole = ceil_div(longest, config.block_size)
    if window is None:
        return whole
    return min(whole, most_held(window, config.longest_chunk, config.block_size))


def _memory(
    config: EngineConfig,
    block_bytes: Mapping[Window, int],
    slot_bytes: int,
    least: int,
    longest: int,
    backend: Backend,
) -> int:
    """The bytes for blocks and states together.

    `least` is the size of one full-length sequence's blocks.
    """
    free, each = backend.free_memory(), sum(block_bytes.values())
    room = max(free - working_memory(config), 0)
    fewest_states, states = slot_bytes * SLOTS_PER_SEQUENCE, slot_bytes * _wanted_slots(config)
    size = config.kv_cache_memory_bytes
    if config.num_blocks:
        size = config.num_blocks * each
        size += max(min(states, int((room - size) * backend.cache_share)), fewest_states)
    if size:
        if size > free:
            name = "num_blocks" if config.num_blocks else "kv_cache_memory_bytes"
            raise ValueError(
                f"{name} asks for a cache of {size / 2**30:.2f} GiB, but only {free / 2**30:.2f} "
                "GiB of memory is free"
            )
        return size
    # The back end's share of what is left, or more if one whole sequence needs it.
    useful = each * ceil_div(longest, config.block_size) * max(config.max_num_seqs or 0, 128)
    if config.max_cache_bytes:
        return min(config.max_cache_bytes, room, useful + 2 * states)
    share = min(int(room * backend.cache_share), useful + 2 * states)
    return max(share, min(least + fewest_states, room * 4 // 5))


def _wanted_slots(config: EngineConfig) -> int:
    drafts = config.speculation.num_speculative_tokens if config.speculation else 0
    return config.most_seqs * (SLOTS_PER_SEQUENCE + drafts) + SLOTS_AT_REST


def _count_slots(
    config: EngineConfig,
    block_bytes: Mapping[Window, int],
    slot_bytes: int,
    memory: int,
    least: int,
) -> int:
    """How many state slots to allocate: up to half of the memory, or less if one full-length
    sequence needs the rest.
    """
    each = sum(block_bytes.values())
    if config.num_blocks:
        count = (memory - config.num_blocks * each) // slot_bytes
    else:
        intervals = memory * config.block_size // (each * SHORTEST_INTERVAL)
        spared = memory - least if config.max_model_len or least <= memory * 3 // 4 else memory
        count = min(_wanted_slots(config) + intervals, min(memory // 2, spared) // slot_bytes)
    if memory < SLOTS_PER_SEQUENCE * slot_bytes + each:
        raise ValueError(
            f"the memory for the cache does not hold {SLOTS_PER_SEQUENCE} recurrent states of "
            f"{slot_bytes} bytes, and a block of {each}"
        )
    return max(count, SLOTS_PER_SEQUENCE)


def _announce_states(config: EngineConfig, num_slots: int, slot_bytes: int) -> None:
    seqs, size = num_slots // SLOTS_PER_SEQUENCE, num_slots * slot_bytes
    log.info("The cache also holds %d recurrent states (%.2f GiB)", num_slots, size / 2**30)
    if seqs < config.most_seqs:
        level = logging.WARNING if config.max_num_seqs else logging.INFO
        log.log(
            level, "The recurrent states suffice for %d sequences at once; others will wait", seqs
        )


def _favour_length(
    config: EngineConfig,
    num_blocks: dict[Window, int],
    block_bytes: Mapping[Window, int],
    needed: Mapping[Window, int],
    memory: int,
) -> None:
    """Move memory from window pools to the full-attention pool, until one full-length sequence
    fits. Equal pools suit short sequences and prefix hits, so a window gives up at most half of its
    pool, unless max_model_len was set.
    """
    for window in filter(None, block_bytes):
        excess = _bytes(num_blocks | {None: needed[None]}, block_bytes) - memory
        kept = max(needed[window], 0 if config.max_model_len else num_blocks[window] // 2)
        wanted = ceil_div(excess, block_bytes[window])
        spare = num_blocks[window] - kept
        if wanted > 0 and spare > 0:
            num_blocks[window] -= min(wanted, spare)
    if num_blocks[None] < needed[None]:
        num_blocks[None] += (memory - _bytes(num_blocks, block_bytes)) // block_bytes[None]


def _bytes(num_blocks: Mapping[Window, int], block_bytes: Mapping[Window, int]) -> int:
    return sum(count * block_bytes[window] for window, count in num_blocks.items())
