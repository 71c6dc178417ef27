"""Choosing the device, what a decode step asks of it, and its memory."""

import importlib.util
import subprocess
import sys

import pytest
import torch
import triton
from support.cuda import NATIVE
from support.cuda.devices import backend_of, watch
from support.driving import answer, drain, greedy, ids, random_tokens, run

from samebits import LLM
from samebits.backends.cuda.runtime import probe
from samebits.config import EngineConfig
from samebits.loading.devices import wants_cuda


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine to the probe. By default it has a usable GPU."""

    def describe(gpus=1, built_for="13.0", runs=True, capability=(9, 0), compiler="cc"):
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setenv("CC", compiler)
        monkeypatch.setenv("PATH", "")
        monkeypatch.setattr(probe, "count_gpus", lambda: gpus)
        monkeypatch.setattr(probe, "_stalled_triton", lambda: None)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: runs)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)

    return describe


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"gpus": 0}, "no NVIDIA driver reports a GPU"),
        ({"built_for": None}, "built without CUDA"),
        ({"runs": False}, "CUDA 13.0, which this driver cannot run"),
        ({"capability": (7, 5)}, "compute capability 7.5"),
        ({"compiler": ""}, "neither gcc nor clang"),
    ],
    ids=str,
)
def test_cuda_says_what_is_missing_and_auto_takes_the_cpu(tiny, machine, caplog, fault, cause):
    machine(**fault)
    with pytest.raises(ValueError, match=cause):
        LLM(tiny, device="cuda")
    assert not wants_cuda(EngineConfig())
    assert (cause in caplog.text) == ("gpus" not in fault)


def test_missing_and_old_packages_are_named(tiny, machine, monkeypatch):
    machine()
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(ValueError, match=r"triton is 3\.5\.1, and 3\.6 or newer"):
        LLM(tiny, device="cuda")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match=r'torch and triton must be installed \(pip.*\[cuda\]"'):
        LLM(tiny, device="cuda")


@pytest.mark.skipif(probe.count_gpus() > 0, reason="Triton starts where there is a GPU")
def test_a_triton_that_cannot_start_is_named():
    assert probe._stalled_triton().startswith("Triton cannot start")


def test_auto_wants_a_usable_gpu(machine):
    machine()
    assert wants_cuda(EngineConfig()) and not wants_cuda(EngineConfig(device="cpu"))


def test_the_fingerprint_tells_devices_apart(tiny, monkeypatch):
    def fingerprint(device, **options):
        return LLM(tiny, device=device, **options).fingerprint

    usual = fingerprint("cuda")
    assert fingerprint("cuda", gpu_memory_utilization=0.8) == usual != fingerprint("cpu")
    monkeypatch.setattr(triton, "__version__", "3.99.0")
    assert fingerprint("cuda") != usual


@pytest.mark.full
def test_a_fresh_process_gets_the_same_bits_and_needs_no_web_framework(tiny):
    """Its interpreter takes none of these tests' shortcuts."""
    script = f"""
import sys
sys.modules.update(fastapi=None, starlette=None, uvicorn=None, numba=None)
from samebits import LLM, SamplingParams
params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=2)
print(LLM({str(tiny)!r}, device="cuda").generate("Hi", params)[0].outputs[0].logprobs)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == f"{run(LLM(tiny, device='cuda'), 'Hi', greedy(2)).outputs[0].logprobs}\n"


def test_a_decode_step_is_graphs_and_one_transfer_each_way(tiny):
    """Three sequences replay what four recorded."""
    llm = LLM(tiny, device="cuda", max_num_batched_tokens=64)
    seen = watch(backend_of(llm))
    for i, count in enumerate([3, 4, 4, 4]):
        llm.engine.add_request(str(i), ids(random_tokens(3, i)), greedy(count, logprobs=None))
    for _ in range(3):
        llm.engine.step()
    seen.clear()
    assert len(drain(llm.engine)[0]) == 3
    assert seen == {"sent": 1, "replays": 4, "sample_row": 1, "received": 1}


def test_a_step_that_fails_on_the_device_is_run_again(tiny):
    llm = LLM(tiny, device="cuda", enable_prefix_caching=False)
    device, prompt = backend_of(llm)._device, random_tokens(5)
    launch = device.launch

    def exhausted(kernel, *arguments, **named):
        if kernel.__name__ == "attend_to_splits":
            raise torch.OutOfMemoryError
        launch(kernel, *arguments, **named)

    llm.engine.add_request("a", ids(prompt), greedy(2))
    llm.engine.step()
    device.launch = exhausted
    with pytest.raises(torch.OutOfMemoryError):
        llm.engine.step()
    device.launch = launch
    assert answer(drain(llm.engine)[0]["a"]) == answer(run(llm, prompt, greedy(2)))


def test_the_cache_is_sized_from_the_share_of_memory(tiny):
    def blocks(share):
        with LLM(tiny, device="cuda", gpu_memory_utilization=share, max_num_seqs=10**6) as llm:
            return llm.engine.last_step.free_blocks

    assert 0 < 1.5 * blocks(0.25) < blocks(0.5)
    with pytest.raises(ValueError, match="GiB of memory is free"):
        blocks(1e-9)


def test_closing_frees_the_weights_and_the_cache(tiny):
    llm = LLM(tiny, device="cuda", kv_cache_memory_bytes=64 << 20)
    runner, reserved = llm.engine.parts.executor.runner, torch.cuda.memory_reserved()
    held = [
        *(cache.data for cache in runner.caches.kv.values()),
        runner.model.embedding.stored.data,
    ]
    llm.close()
    for tensor in held:
        assert tensor.untyped_storage().nbytes() == 0
    assert not NATIVE or torch.cuda.memory_reserved() <= reserved - (60 << 20)
