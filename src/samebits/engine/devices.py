"""Picks the back end."""

import logging

from ..backends.base import Backend
from ..backends.cuda.runtime import probe
from ..config import EngineConfig
from ..util import host

log = logging.getLogger(__name__)


def create_backend(config: EngineConfig) -> Backend:
    if wants_cuda(config):
        from . import gpu_trial  # PyTorch is slow to import

        if not (fault := None if probe.interpreting() else gpu_trial.find_fault(config)):
            return gpu_trial.cuda_backend(config)
        if config.device == "cuda":
            raise ValueError(f'the GPU cannot be used: {fault}; device="cpu" avoids it')
        log.warning("Using the CPU although there is a GPU: %s", fault)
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
    if obstacle := probe.obstacle():
        log.warning("Using the CPU although there is a GPU: %s", obstacle)
    return not obstacle
