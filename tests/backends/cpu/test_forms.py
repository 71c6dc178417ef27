"""Weights take the form that the CPU measures as faster, and no answer changes."""

import numpy as np
import pytest
from support.checkpoints import BF16, write_model
from support.driving import answer, greedy, ids, random_tokens, run
from support.forms import pretend_plain_wins_from
from support.ops import normal

from samebits import LLM
from samebits.backends.cpu import forms
from samebits.backends.cpu.backend import CpuBackend
from samebits.backends.cpu.kernels.packed import PackedWeights
from samebits.backends.cpu.runtime.threads import Threads
from samebits.backends.specs import MatrixSpec
from samebits.util import host

PROMPTS = [ids(random_tokens(5, seed)) for seed in range(8)]
NO_DRAFTS = {"speculative_config": {"method": "none"}}


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path, dtype=BF16)


def is_packed(llm):
    return isinstance(llm.engine.parts.executor.runner.model.unembedding.storage, PackedWeights)


def answers(llm, count):
    return [answer(x) for x in llm.generate(PROMPTS[:count], greedy(30), use_tqdm=False)]


def test_the_form_follows_the_load(folder, monkeypatch):
    pretend_plain_wins_from(4, monkeypatch)
    llm, expected = LLM(folder, **NO_DRAFTS), answers(LLM(folder, pack_weights=False), 8)
    for streams, packed in ((1, True), (8, False), (8, False), (2, True), (8, False)):
        assert answers(llm, streams) == expected[:streams]
        assert is_packed(llm) == packed


def test_one_larger_step_changes_nothing(folder, monkeypatch):
    pretend_plain_wins_from(4, monkeypatch)
    llm = LLM(folder, **NO_DRAFTS)
    for seed in range(10):
        run(llm, random_tokens(20, seed), greedy(10))
        assert is_packed(llm)


@pytest.mark.parametrize("reason", ["option", "memory", "cache"])
def test_weights_stay_packed_when_asked_or_short_of_memory(folder, monkeypatch, reason):
    pretend_plain_wins_from(1, monkeypatch)
    monkeypatch.setattr(host, "free_memory", lambda: 2**30)
    options = {"option": {"pack_weights": True}, "cache": {"kv_cache_memory_bytes": 800 * 2**20}}
    llm = LLM(folder, **options.get(reason, {}))
    if reason == "memory":
        monkeypatch.setattr(host, "free_memory", lambda: 2**20)
    answers(llm, 8)
    assert is_packed(llm)


def test_experts_go_by_their_own_rows(monkeypatch):
    pretend_plain_wins_from(4, monkeypatch)
    backend = CpuBackend(1, packs=None)
    specs = [MatrixSpec(outputs=64, inputs=64, experts=count, dtype=BF16) for count in (1, 8)]
    matrices = [backend.matrix(x, [normal(64 * x.experts, 64).astype(BF16)], None) for x in specs]
    for _ in range(40):
        backend._forms.observe((x.spec.experts, 16, x.weights) for x in matrices)
    assert [isinstance(x.storage, PackedWeights) for x in matrices] == [False, True]


def test_the_probe_times_both_forms():
    probe = forms.Probe(Threads(1))
    assert np.isfinite(probe.plain_saving(3)) and min(probe.conversions) > 0
    kernels = [
        set(stage._recordings[4, 1, 0]._programs[0][0]._words[:1]) for stage in probe._stages
    ]
    assert kernels[0] != kernels[1]
