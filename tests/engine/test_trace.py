"""`trace_file` and `samebits timeline`."""

import math

import matplotlib.image
import pytest
from support.commands import samebits
from support.driving import drain, greedy, ids, random_tokens, run

from samebits import LLM
from samebits.engine.trace import read_trace
from samebits.tools.timeline import BARS, MARKS, read_lanes


def test_a_trace_agrees_with_the_steps_and_is_drawn(tiny, tmp_path):
    path, picture = tmp_path / "trace", tmp_path / "out.png"
    drafts = {"model": tiny, "num_speculative_tokens": 2, "adaptive": False}
    options = {"block_size": 4, "num_blocks": 16, "max_num_batched_tokens": 8}
    with LLM(tiny, trace_file=path, speculative_config=drafts, **options) as llm:
        for name in ("a", "b", "$c_$"):
            llm.engine.add_request(name, ids(random_tokens(21)), greedy(30))
        outputs, records = drain(llm.engine)
    header, steps = read_trace(path)
    assert header["version"] == 1
    for step, record in zip(steps, records, strict=True):
        assert {x["request"]: x["tokens"] + x["drafted"] for x in step["spans"]} == record.grants
        assert step["preempted"] == record.preempted
        assert sum(x["accepted"] for x in step["spans"]) == record.accepted

    _, lanes = read_lanes(path, 0, math.inf)
    assert len(lanes["a"].bars["prefill"]) == 3 and not lanes["a"].marks
    assert outputs["b"].num_cached_tokens and lanes["b"].marks["cache hit"]
    assert samebits("timeline", path, path, "-o", picture).returncode == 0
    pixels = (matplotlib.image.imread(picture)[..., :3] * 255).round().astype(int)
    colours = {"#{:02x}{:02x}{:02x}".format(*x) for x in pixels.reshape(-1, 3).tolist()}
    assert {BARS["prefill"], BARS["accepted drafts"], *(x for _, x in MARKS.values())} <= colours


def test_a_trace_replaces_only_a_trace_and_may_end_in_mid_line(tiny, tmp_path):
    path = tmp_path / "trace"
    for tokens in (9, 3):
        with LLM(tiny, trace_file=path) as llm:
            run(llm, "a", greedy(tokens))
    path.write_bytes(path.read_bytes()[:-9])
    assert len(list(read_trace(path)[1])) == 2
    path.write_text("notes")
    with pytest.raises(ValueError, match="is not a trace"):
        LLM(tiny, trace_file=path)
    assert path.read_text() == "notes"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb", "not a samebits trace"),
        ('{"format": "samebits-trace", "version": 2}', "of version 2"),
        ('{"format": "samebits-trace", "version": 1}', "has no steps"),
        ('{"format": "samebits-trace", "version": 1}\n{}', "a damaged step"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_lanes(tmp_path / "trace", 0, math.inf)
