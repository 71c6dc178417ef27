"""A GPU's kernels are tried against the CPU's before they answer anything."""

import numpy as np
import pytest
from support.checkpoints import edit_tensors, read_tensors
from support.driving import chosen_logprobs, greedy, random_tokens, run
from support.families import save_family

from samebits import LLM
from samebits.backends.cuda.ops import Launcher
from samebits.backends.ops import Ops
from samebits.config import EngineConfig
from samebits.engine import gpu_trial, start
from samebits.loading import devices


@pytest.fixture(autouse=True)
def fresh_record(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_trial, "cache_folder", lambda: tmp_path)


@pytest.mark.full
def test_sound_kernels_pass_once_after_every_operation_is_tried(monkeypatch):
    untried = {name for name in vars(Ops) if not name.startswith("_")} - {"from_host", "run_layer"}

    def noting(ops, name):
        untried.discard(name)
        return object.__getattribute__(ops, name)

    monkeypatch.setattr(Launcher, "__getattribute__", noting)
    assert gpu_trial.find_fault(EngineConfig()) is None and not untried
    monkeypatch.setattr(gpu_trial, "_try", lambda *_: "it is tried again")
    assert gpu_trial.find_fault(EngineConfig()) is None
    assert gpu_trial.find_fault(EngineConfig(quantization="int8")) == "it is tried again"


def test_auto_takes_the_cpu_where_a_kernel_is_wrong_and_cuda_is_refused(
    llm, tiny, monkeypatch, caplog
):
    linear = Launcher.linear
    monkeypatch.setattr(
        Launcher, "linear", lambda ops, x, weight, residual=None: linear(ops, x, weight)
    )
    monkeypatch.setattr(devices, "wants_cuda", lambda config: config.device != "cpu")
    monkeypatch.setattr(start.probe, "interpreting", lambda: False)
    assert LLM(tiny).fingerprint == llm.fingerprint
    assert "Using the CPU although there is a GPU: its kernels disagree" in caplog.text
    monkeypatch.setattr(Launcher, "linear", lambda *_: 1 / 0)
    with pytest.raises(ValueError, match=r'fail to run \(ZeroDivisionError.*device="cpu"'):
        LLM(tiny, device="cuda")


def test_gemmas_large_residuals_do_not_saturate_in_a_float16_file(tmp_path):
    folder, prompt = save_family(tmp_path / "gemma", "gemma3", "float16"), random_tokens(9)
    norms = {x: y for x, y in read_tensors(folder).items() if "post_" in x}
    edit_tensors(folder, {name: np.full_like(x, 40000) for name, x in norms.items()})
    found, expected = (
        chosen_logprobs(
            run(
                LLM(folder, device=x, max_model_len=64), prompt, greedy(1, prompt_logprobs=0)
            ).prompt_logprobs,
            prompt,
        )
        for x in ("cuda", "cpu")
    )
    assert found == pytest.approx(expected, abs=0.15)
