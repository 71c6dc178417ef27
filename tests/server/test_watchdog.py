"""Telling an engine that hangs from one that is slow or idle. `tests/cluster` stops a real one."""

import asyncio
import itertools
import tempfile

import pytest
from support.serving import wait_for

from samebits.checkpoints.opening import open_checkpoint
from samebits.config import EngineConfig
from samebits.util.process import HANG_VARIABLE
from samebits.worker import watchdog
from samebits.worker.client import EngineClient, EngineDied
from samebits.worker.watchdog import LOOKS, Pulse, watch


@pytest.fixture
def file():
    with tempfile.TemporaryFile() as shared:
        yield shared.fileno()


@pytest.fixture
def pulse(monkeypatch, file):
    monkeypatch.setenv(HANG_VARIABLE, "0.02")
    return Pulse(file)


@pytest.mark.parametrize("excuse", ["beats", "is not needed"])
def test_it_gives_up_only_after_enough_looks_in_a_row_without_a_beat(pulse, excuse):
    """Until the hundredth look the engine has an excuse, though only at every tenth."""
    looks = 0

    class Watched:
        patience = pulse.patience

        @property
        def beats(self):
            nonlocal looks
            looks += 1
            return min(looks, 100) // 10 if excuse == "beats" else 0

    def needed():
        return excuse == "beats" or looks > 100 or looks % 10 > 0

    async def until_it_hangs():
        hung = asyncio.Event()
        watch(Watched(), needed, hung.set)
        await hung.wait()

    asyncio.run(until_it_hangs())
    assert looks == 100 + LOOKS + 1


@pytest.mark.full
@pytest.mark.parametrize(
    "hang", ["time.sleep(3600)", "while True: pass"], ids=["asleep", "spinning"]
)
def test_a_load_that_hangs_fails(tiny, tmp_path, monkeypatch, hang):
    code = f"import time, samebits.engine.start as s\ndef load(*_):\n  {hang}\ns.load = load"
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(HANG_VARIABLE, "1")
    monkeypatch.setattr(watchdog, "MIN_LOADING_SECONDS", 4)
    with pytest.raises(EngineDied, match=f"no progress in loading.*{HANG_VARIABLE}"):
        EngineClient(open_checkpoint(tiny), EngineConfig(), "m")


def test_a_slow_load_goes_on_while_it_gets_anywhere(pulse, monkeypatch):
    monkeypatch.setattr(watchdog, "MIN_LOADING_SECONDS", 0)
    looks = itertools.count()

    def is_done(_):
        if (look := next(looks)) % LOOKS == 0:
            pulse.beat()
        return look == 10 * LOOKS

    assert pulse.wait_for_load(is_done) and not pulse.wait_for_load(lambda _: False)


def test_the_pulse_beats_while_tasks_finish_or_the_engine_rests_and_not_otherwise(pulse):
    counts, asked = itertools.chain(range(4), itertools.repeat(3)), []
    pulse.follow(lambda: asked.append(1) or next(counts))
    wait_for(lambda: len(asked) > 10)
    assert pulse.beats == 4
    with pulse.resting():
        wait_for(lambda: pulse.beats > 4)
    pulse.patience = 3600  # its thread cannot be ended


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "inf"])
def test_a_bad_limit_is_named(monkeypatch, text, file):
    monkeypatch.setenv(HANG_VARIABLE, text)
    with pytest.raises(ValueError, match=f"{HANG_VARIABLE} must be a number of seconds.*{text}"):
        Pulse(file)


def test_zero_turns_it_off(monkeypatch, file):
    async def look():
        watch(Pulse(file), lambda: asked.append(1) or True, lambda: None)

    monkeypatch.setenv(HANG_VARIABLE, "0")
    asked = []
    asyncio.run(look())
    assert not asked
