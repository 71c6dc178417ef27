"""Picks the back end."""

import logging

from ..backends.base import Backend
from ..backends.cuda.runtime import probe
from ..config import EngineConfig
from ..util import host

log = logging.getLogger(__name__)


def create_backend(config: EngineConfig) -> Backend:
    if wants_cuda(config):
        from ..backends.cuda.backend import CudaBackend, open_device  # PyTorch is slow to import

        device = open_device(config.gpu_memory_utilization)
        return CudaBackend(device, compute_in_float32=config.computes_in_float32)
    from ..backends.cpu.backend import CpuBackend  # Numba is slow to import

    cores = host.usable_cores()
    log.info("Using %d threads; %d cores are usable", config.threads or cores, cores)
    return CpuBackend(config.threads or cores, config.pack_weights)


def wants_cuda(config: EngineConfig) -> bool:
    if config.device == "cuda":
        if obstacle := probe.obstacle():
            raise ValueError(f'device="cuda" is not available: {obstacle}')
        return True
    if config.device == "cpu" or probe.interpreting() or not probe.count_gpus():
        return False
    return auto_takes_gpu(probe.obstacle())


def auto_takes_gpu(obstacle: str | None) -> bool:
    """What device="auto" decides, and says, where there is a GPU."""
    if obstacle:
        log.warning("Using the CPU although there is a GPU: %s", obstacle)
        return False
    log.warning('Using the CUDA back end, which is untested on hardware; device="cpu" avoids it')
    return True
