"""Picks the back end."""

import logging
from collections.abc import Callable

from ..backends.base import Backend
from ..backends.cuda.runtime import probe
from ..config import EngineConfig
from ..util import host

log = logging.getLogger(__name__)


def create_backend(config: EngineConfig, is_quantized: bool = False) -> Backend:
    """`is_quantized` is about the checkpoint."""
    if wants_cuda(config, is_quantized):
        from ..backends.cuda.backend import CudaBackend, open_device  # PyTorch is slow to import

        device = open_device(config.gpu_memory_utilization)
        return CudaBackend(device, compute_in_float32=config.computes_in_float32)
    from ..backends.cpu.backend import CpuBackend  # Numba is slow to import

    cores = host.usable_cores()
    log.info("Using %d threads; %d cores are usable", config.threads or cores, cores)
    return CpuBackend(config.threads or cores)


def wants_cuda(config: EngineConfig, is_quantized: bool = False) -> bool:
    if config.device == "cuda":
        if obstacle := probe.obstacle():
            raise ValueError(f'device="cuda" is not available: {obstacle}')
        return True
    if config.device == "cpu" or probe.interpreting() or not probe.count_gpus():
        return False
    return auto_takes_gpu(config, probe.obstacle, is_quantized)


def auto_takes_gpu(
    config: EngineConfig, find_obstacle: Callable[[], str | None], is_quantized: bool = False
) -> bool:
    """What device="auto" decides, and says, where there is a GPU."""
    rounds = config.quantization or is_quantized
    obstacle = "quantization has no CUDA kernels" if rounds else find_obstacle()
    if obstacle:
        log.warning("Using the CPU although there is a GPU: %s", obstacle)
        return False
    log.warning('Using the CUDA back end, which is untested on hardware; device="cpu" avoids it')
    return True
