"""What a model can do and how much memory it needs, without loading it."""

from collections import Counter
from dataclasses import dataclass, replace

from ..backends.cpu.backend import CpuBackend
from ..config import EngineConfig
from ..execution.model_trace import ModelTrace
from ..intake.abilities import Abilities
from ..layers.model import Model
from ..scheduling.cache.states import SLOTS_PER_SEQUENCE
from ..util.integers import ceil_div
from ..weights.loader import Loader
from .cache_size import working_memory
from .model import find_checkpoint, pinned, resolve
from .pooling import resolve_pooling
from .speculation import Speculation

PROCESS_BYTES = 256 << 20  # the interpreter, the kernels and the grammars' sandbox
LEAST_TOKENS, USUAL_TOKENS = 512, 8192
USUAL_SEQUENCES = 4  # that have recurrent states


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """An engine's memory, in bytes. The cache's three sizes are equal if the options fix it."""

    fixed: int  # all but the cache
    least_cache: int
    usual_cache: int
    full_cache: int  # holds a sequence of the model's whole length
    grows: bool  # whether a still larger cache is of use

    @property
    def least(self) -> int:
        return self.fixed + self.least_cache


@dataclass(frozen=True, kw_only=True)
class Survey:
    # These two load the same files at any later time.
    model: str
    config: EngineConfig
    abilities: Abilities
    footprint: Footprint
    loader: Loader[Model]
    weight_bytes: int  # in memory
    has_experts: bool

    def advice_for(self, memory: int) -> str:
        """The end of a sentence that says that the model needs more than so much memory."""
        room = memory - (self.footprint.least - self.weight_bytes)
        if room > 0 and self.has_experts:
            return f"; with --weights-memory-bytes {room >> 20}M its experts are read from disk"
        return f"; {self.loader.what_would_fit(room)}" if room > 0 else ""


def survey(model: str, given: EngineConfig) -> Survey:
    checkpoint = find_checkpoint(model, given)
    backend = CpuBackend(1, bool(given.pack_weights))  # by default, weights may be unpacked later
    processor, loader, config, longest = resolve(checkpoint, given, backend)
    dry = loader.dry_model
    trace = ModelTrace(dry, config)
    speculation = Speculation(loader, trace, processor.tokenizer, config)
    block_bytes = (trace.block_bytes(backend) + Counter({None: speculation.block_bytes})).total()
    states = (trace.state_bytes + speculation.state_bytes) * SLOTS_PER_SEQUENCE * USUAL_SEQUENCES

    def cache_for(tokens: int) -> int:
        blocks = config.num_blocks or ceil_div(tokens, config.block_size)
        size = config.kv_cache_memory_bytes or blocks * block_bytes + states
        return min(size, config.max_cache_bytes or size)

    least = config.max_model_len or min(LEAST_TOKENS, longest)
    is_sized = config.num_blocks or config.kv_cache_memory_bytes
    weights = min(loader.bytes, config.weights_memory_bytes or loader.bytes)
    processes = 1 + config.ranks * (config.ranks > 1)
    working = processes * PROCESS_BYTES + config.ranks * working_memory(config)
    footprint = Footprint(
        fixed=weights + speculation.weight_bytes + working,
        least_cache=cache_for(least),
        usual_cache=cache_for(max(least, USUAL_TOKENS)),
        full_cache=cache_for(max(longest, USUAL_TOKENS)),
        grows=dry.causal and not (is_sized or config.max_cache_bytes),
    )
    abilities = Abilities(
        max_model_len=longest,
        capacity=longest,
        generates=dry.unembedding is not None,
        has_template=processor.template.present,
        takes_images=processor.tiler is not None,
        pooling=resolve_pooling(checkpoint, dry, config, longest),
    )
    model, given = pinned(model, checkpoint, given)
    given = replace(given, tokenizer_revision=processor.commit)
    return Survey(
        model=model,
        config=given,
        abilities=abilities,
        footprint=footprint,
        loader=loader,
        weight_bytes=weights,
        has_experts=trace.expert_cost > 0,
    )
