"""Decides between the CPU and a GPU."""

import logging

from ..backends.base import Backend
from ..backends.cuda.runtime import probe
from ..config import EngineConfig
from ..util import host

log = logging.getLogger(__name__)


def cpu_backend(config: EngineConfig) -> Backend:
    from ..backends.cpu.backend import CpuBackend  # Numba is slow to import

    threads = config.threads or host.best_thread_count()
    log.info("Using %d threads; %d cores are usable", threads, host.usable_cores())
    # Weights that were unpacked later would outgrow a budget.
    is_fixed = config.weights_memory_bytes and config.pack_weights is None
    return CpuBackend(threads, True if is_fixed else config.pack_weights)


def ranks_backend(config: EngineConfig) -> Backend:
    from ..backends.ranks.backend import RanksBackend
    from ..backends.ranks.group import Settings
    from ..backends.ranks.layout import Layout

    layout = Layout(config.pipeline_parallel_size, config.tensor_parallel_size)
    settings = Settings(layout, config.threads, config.pack_weights)
    return RanksBackend(settings, config.rank_launcher, config.master_addr)


def wants_cuda(config: EngineConfig) -> bool:
    if config.device == "cuda":
        if obstacle := config.cpu_only or probe.obstacle():
            raise ValueError(f'device="cuda" is not available: {obstacle}')
        return True
    if config.device == "cpu" or probe.interpreting() or not probe.count_gpus():
        return False
    if obstacle := config.cpu_only or probe.obstacle():
        log.warning("Using the CPU although there is a GPU: %s", obstacle)
    return not obstacle
