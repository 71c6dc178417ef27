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


@pytest.mark.skipif(NATIVE, reason="make gpu-check runs it in full")
def test_a_rehearsal_reports_every_figure_and_disowns_them(capsys):
    BENCHMARK["main"]()
    printed = capsys.readouterr().out
    assert "mean nothing" in printed.splitlines()[0]
    assert len(re.findall(r"^(qkv|out|gate, up|down) .*×$", printed, re.M)) == 2 * 4 * 3
    targets = re.findall(r"^(\w+) .* target (\S+)×", printed, re.M)
    assert targets == [("decode", "0.6"), ("prefill", "0.5"), ("generate", "5")] * 2
