"""Finds out whether a GPU is usable. PyTorch takes seconds to import, so it is asked last."""

import ctypes
import importlib.util
import os
import re
import shutil

OLDEST = {"torch": (2, 11), "triton": (3, 6)}


def interpreting() -> bool:
    """Whether Triton is to run kernels with NumPy, on CPU tensors."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def count_gpus() -> int:
    """Ask the driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def obstacle() -> str | None:
    """What keeps this back end from running, if anything does."""
    lacking = []
    if not interpreting() and not count_gpus():
        lacking.append("no NVIDIA driver reports a GPU")
    if absent := [name for name in OLDEST if not importlib.util.find_spec(name)]:
        lacking.append(f'{" and ".join(absent)} must be installed (pip install ".[cuda]")')
    return ", and ".join(lacking) or _old_package() or (None if interpreting() else _unfit_gpu())


def _old_package() -> str | None:
    for name, oldest in OLDEST.items():
        try:
            version = importlib.import_module(name).__version__
        except (ImportError, OSError) as error:
            return f"{name} cannot be imported: {error}"
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            return f"{name} is {version}, and {oldest[0]}.{oldest[1]} or newer is needed"
    return None


def _unfit_gpu() -> str | None:
    import torch

    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return f"PyTorch was built for CUDA {torch.version.cuda}, which this driver cannot run"
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        return f"the GPU has compute capability {major}.{minor}, and 8.0 or higher is needed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launchers with a C compiler, and neither gcc nor clang is found"
    return _stalled_triton()


def _stalled_triton() -> str | None:
    """Why Triton cannot start, or None.

    Its first use builds a C module, which needs Python's headers and the driver's library.
    """
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # from the compiler, the loader or Triton's own assertions
        return f"Triton cannot start (are Python's C headers installed?): {error}"
    return None
