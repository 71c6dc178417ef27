"""What evaluations gain: scoring choices from the cache, and auditing answers."""

import argparse
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from common import HERE, LARGE, SMALL, alternate, ratio, seconds_of

from samebits import LLM, SamplingParams
from samebits.batch.audit import audit
from samebits.batch.run import run_batch
from samebits.config import EngineConfig
from samebits.server.options import ServerOptions
from samebits.worker.service import Service

QUESTIONS = 8


def scoring(rounds):
    """Time scoring as lm-evaluation-harness asks for it: 400 tokens of shots, a question of 24, and
    a choice of 3.
    """
    engines = {caching: LLM(SMALL, enable_prefix_caching=caching) for caching in (True, False)}
    shots, *rest = (random.choices(range(100, 9000), k=k) for k in (400, *[24] * QUESTIONS))
    prompts = [{"prompt_token_ids": [*shots, *own, 50 + x, 7, 8]} for own in rest for x in range(4)]
    params, scores = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=1), {}

    def score(caching):
        engines[caching].reset_prefix_cache()
        outputs = engines[caching].generate(prompts, params, use_tqdm=False)
        scores[caching] = [list(output.prompt_logprobs) for output in outputs]

    score(True)  # loads the kernels
    runs = alternate({caching: partial(seconds_of, score, caching) for caching in engines}, rounds)
    assert scores[True] == scores[False]
    print(
        f"Scoring {QUESTIONS} questions: {ratio(runs[False], runs[True]):.1f}x as fast from the cache"
    )


def while_serving(function, *arguments, **keywords):
    """The seconds that it takes, without those of loading the model."""
    entered = []
    with mock.patch.object(
        Service, "__enter__", lambda own: entered.append(time.perf_counter()) or own
    ):
        function(*arguments, **keywords)
    return time.perf_counter() - entered[0]


def auditing(rounds):
    """Sampled chat answers, of which the results have only the text."""
    asks = json.loads((HERE / "prompts/speculation.json").read_text())["chat"]
    bodies = [
        {"messages": [{"role": "user", "content": x["ask"]}], "max_tokens": 200, "temperature": 1}
        for x in asks
    ]
    lines = [
        {"custom_id": i, "url": "/v1/chat/completions", "body": x} for i, x in enumerate(bodies)
    ]
    plain = EngineConfig(speculative_config={"method": "none"}, max_num_seqs=1, max_model_len=1024)
    made, checked = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "requests"), Path(folder, "results")
            files[0].write_text("\n".join(map(json.dumps, lines)))
            made.append(while_serving(run_batch, LARGE, plain, ServerOptions(), *files))
            checked.append(
                while_serving(audit, LARGE, EngineConfig(max_model_len=1024), *files, sys.exit)
            )
    print(f"Auditing: {ratio(made, checked):.1f}x as fast as decoding one by one", made, checked)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    scoring(rounds)
    auditing(rounds)
