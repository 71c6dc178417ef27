"""Draws the README's timeline: a long prompt lands on running streams."""

import tempfile
from pathlib import Path

from common import HERE, SMALL

from samebits import LLM, SamplingParams
from samebits.cli.timeline import timeline
from samebits.tools.bench import prefill_rate, random_prompt

ARRIVALS = {
    0: {f"stream {i}": (12, 130) for i in (1, 2, 3)},
    30: {"long prompt": (1500, 20)},
    31: {"short prompt": (10, 20)},
}

with tempfile.TemporaryDirectory() as folder:
    with LLM(SMALL) as llm:
        prefill_rate(llm, 32)  # loads the kernels
    for chunked, trace in ((False, "off.trace"), (True, "on.trace")):
        with LLM(SMALL, enable_chunked_prefill=chunked, trace_file=Path(folder, trace)) as llm:
            for step in range(200):
                for name, (length, tokens) in ARRIVALS.get(step, {}).items():
                    params = SamplingParams(max_tokens=tokens, ignore_eos=True)
                    llm.engine.add_request(name, random_prompt(llm, length), params)
                llm.engine.step()
    timeline(*sorted(Path(folder).iterdir()), output=HERE.parent / "docs/timeline.png")
