"""The GPU benchmark, so that it works on the day that there is a GPU."""

import re
import runpy
from pathlib import Path

import pytest
from support.cuda import NATIVE

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "gpu.py"))


def test_the_shapes_have_the_sizes_in_their_names():
    smol, ouro = BENCHMARK["SHAPES"]
    embedding = 49152 * 2048
    assert smol.decode_bytes(0) / 2 == pytest.approx(1.71e9, rel=0.005)
    assert ouro.prefill_flops(1) / 2 / 4 + 2 * embedding == pytest.approx(1.43e9, rel=0.005)


def test_the_figures_follow_from_the_times(monkeypatch, capsys):
    """The expected values are worked out by hand, for the first shape on an imaginary GPU."""
    module = BENCHMARK["report_shape"].__globals__
    monkeypatch.setitem(module, "compare_matmuls", lambda *_: 400e12)
    monkeypatch.setitem(module, "time_samebits", lambda *_: (0.002, 0.04, 2.0))
    monkeypatch.setitem(module, "time_transformers", lambda *_: 12.0)
    BENCHMARK["report_shape"](None, None, BENCHMARK["SHAPES"][0], BENCHMARK["LOAD"], 3e12)
    found = re.findall(r"(\d+) tokens/s +(\S+)× .*: (\w+)$", capsys.readouterr().out, re.M)
    # 3.46 GB read in 2 ms; 2 * 1.56e9 * 2048 operations in 40 ms; 4096 tokens in 2 s.
    assert found == [
        ("500", "0.58", "missed"),
        ("51200", "0.40", "missed"),
        ("2048", "6.00", "met"),
    ]


@pytest.mark.full
@pytest.mark.skipif(NATIVE, reason="make gpu-check runs it in full")
def test_a_rehearsal_reports_every_figure_and_disowns_them(capsys):
    BENCHMARK["main"]()
    printed = capsys.readouterr().out
    assert "mean nothing" in printed.splitlines()[0]
    assert len(re.findall(r"^(qkv|out|gate, up|down) .*×$", printed, re.M)) == 2 * 4 * 3
    targets = re.findall(r"^(\w+) .* target (\S+)×", printed, re.M)
    assert targets == [("decode", "0.6"), ("prefill", "0.5"), ("generate", "5")] * 2
