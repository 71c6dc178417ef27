"""Decides where a model's weights live on a CPU: copied into memory, mapped, or partly on disk."""

import logging
import os
import time

from ..backends.cpu import paging
from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.mixed_matrix import part_specs
from ..config import EngineConfig
from ..execution.model_trace import ModelTrace
from ..layers.model import Model
from ..util.units import gib
from ..weights.dry import DryWeights
from ..weights.ledger import Ledger
from ..weights.loader import LEAST_ROOM, Loader
from .cache_size import working_memory
from .preparing import Preparation

log = logging.getLogger(__name__)

EXPERTS_SHARE = 0.8  # of the memory that the other weights leave; the cache gets the rest
PATCHES_SHARE = 0.02  # the most that a packed matrix's patches add to it
SLOW_LOAD_SECONDS = 4.0


def load_weights(
    loader: Loader[Model], trace: ModelTrace, config: EngineConfig
) -> tuple[Model, Ledger]:
    backend = loader.backend
    assert isinstance(backend, CpuBackend)
    dry, began = loader.inspect(config.load_format), time.monotonic()
    if dry.bytes > (config.weights_memory_bytes or backend.free_memory() - LEAST_ROOM):
        footprint = PagedFootprint(dry, backend)
        if budget := _budget(loader, dry, footprint, config):
            return _page(loader, dry, backend, trace, config, footprint, budget)
    loader.check_memory(dry)
    preparation = Preparation(loader, dry, backend, config)
    if config.map_weights:
        return preparation.load()
    if config.map_weights is None and os.path.exists(preparation.path):
        try:
            return preparation.load()
        except (OSError, ValueError) as error:  # such as a full disk, when the file is made again
            log.warning("The weights are copied, since they cannot be mapped: %s", error)
    loaded = loader.read(dry)
    if (seconds := time.monotonic() - began) > SLOW_LOAD_SECONDS and config.map_weights is None:
        hint = "Loading took %.0f s. After `samebits prepare` it starts at once, for %s of disk."
        log.info(hint, seconds, gib(dry.bytes))
    return loaded


class PagedFootprint:
    """The bytes that a model's weights take if its experts and large tables stay on disk."""

    def __init__(self, dry: DryWeights, backend: CpuBackend) -> None:
        sizing = backend.for_preparing()
        specs = [binding.spec for binding, _ in dry.ledger.matrices]
        sizing.page(0)
        self.resident = self.experts = 0  # the second is what slots for all experts would take
        self.least_share = 0.0  # of the experts, which gives each matrix one slot
        for spec in (part for whole in specs for part in part_specs(whole)):
            size = sizing.matrix_bytes(spec)
            if spec.is_routed:
                self.experts += spec.experts * paging.slot_bytes(size // spec.experts)
                self.least_share = max(self.least_share, 1 / spec.experts)
            elif sizing.stays_on_disk(spec):
                self.resident += paging.TABLE_BYTES
            else:
                self.resident += size + (int(size * PATCHES_SHARE) if sizing.packs(spec) else 0)
        self.least = self.resident + int(self.least_share * self.experts) + 1


def _budget(
    loader: Loader[Model], dry: DryWeights, footprint: PagedFootprint, config: EngineConfig
) -> int | None:
    """The memory for a paged model's weights, or None if paging would not help."""
    free, name = loader.backend.free_memory(), loader.checkpoint.name
    if budget := config.weights_memory_bytes:
        if budget < (least := min(footprint.least, dry.bytes)):
            raise ValueError(
                f"weights_memory_bytes is {budget}, but {name} needs at least {least} "
                f"({gib(least)}): only experts and large embedding tables can stay on disk"
            )
        if budget > free:
            raise ValueError(f"weights_memory_bytes is {gib(budget)}, but only {gib(free)} is free")
        return budget
    spare = free - working_memory(config) - footprint.least - (config.kv_cache_memory_bytes or 0)
    if spare < 0 or footprint.least >= dry.bytes or config.map_weights is False:
        return None
    return footprint.least + int(spare * (1 if config.kv_cache_memory_bytes else EXPERTS_SHARE))


def _page(
    loader: Loader[Model],
    dry: DryWeights,
    backend: CpuBackend,
    trace: ModelTrace,
    config: EngineConfig,
    footprint: PagedFootprint,
    budget: int,
) -> tuple[Model, Ledger]:
    name, size = loader.checkpoint.name, dry.bytes
    if config.speculation and config.speculation.method == "quantized":
        raise ValueError(f'{name} does not fit in memory, so the method "quantized" has no room')
    share = min((budget - footprint.resident) / (footprint.experts or 1), 1)
    pager = backend.page(share)
    loaded = Preparation(loader, dry, backend, config).load()
    expected = "its large embedding tables stay on disk, which costs little speed"
    if share < 1 and footprint.experts:
        weights = sum(
            x.spec.experts * x.spec.outputs * x.spec.inputs
            for x, _ in dry.ledger.matrices
            if x.spec.is_routed
        )
        read = footprint.experts * (1 - share) * trace.expert_cost / weights
        speed = pager.measure_disk()
        expected = (
            f"{1 - share:.0%} of its experts stay on disk. That disk reads {speed / 1e9:.2f} GB/s, "
            f"which allows one stream about {speed / read:.3g} tokens a second"
        )
    log.warning(
        "The weights of %s take %s and may have %s, so %s", name, gib(size), gib(budget), expected
    )
    return loaded
