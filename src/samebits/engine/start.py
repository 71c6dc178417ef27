"""Starts an engine on the device that the options ask for."""

import logging

from ..backends.base import Backend
from ..backends.cuda.runtime import probe
from ..checkpoints.checkpoint import Checkpoint
from ..config import EngineConfig
from ..loading import devices
from ..loading.startup import load
from .core import Engine

log = logging.getLogger(__name__)


def start_engine(checkpoint: Checkpoint, config: EngineConfig) -> Engine:
    backend = _create_backend(config)
    try:
        return Engine(load(checkpoint, config, backend))
    except BaseException:
        backend.close()  # a kept traceback would keep its threads and ranks
        raise


def _create_backend(config: EngineConfig) -> Backend:
    if devices.wants_cuda(config):
        from . import gpu_trial  # PyTorch is slow to import

        if not (fault := None if probe.interpreting() else gpu_trial.find_fault(config)):
            return gpu_trial.cuda_backend(config)
        if config.device == "cuda":
            raise ValueError(f'the GPU cannot be used: {fault}; device="cpu" avoids it')
        log.warning("Using the CPU although there is a GPU: %s", fault)
    return devices.ranks_backend(config) if config.ranks > 1 else devices.cpu_backend(config)
