"""Writes a sample of each stored format, for `data/released/`. Run it once, at a release:

    PYTHONPATH=tests python -m support.pinning tests/data/released/VERSION

The folder must already hold the release's `program.py` and `batch-input.jsonl`.
"""

import contextlib
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from samebits import LLM, SamplingParams, compare
from samebits.config import EngineConfig
from samebits.head_training import fitting
from samebits.rollouts import rollout_lines

from . import pinned
from .batches import line, write_lines
from .checkpoints import TINY, write_model
from .commands import in_process
from .driving import drain
from .records import LETTERS, say
from .serving import Server
from .trainers import trainer
from .training import write_trained

SAMPLED = SamplingParams(max_tokens=8, seed=5, logprobs=1, ignore_eos=True)
QUESTION = [{"role": "user", "content": "hi"}]
FOLLOW_UP = {"input": "More", "seed": 2, "max_output_tokens": 16, "return_token_ids": True}
ITEMS = [line(str(i), prompt=f"Item {i} is", max_tokens=6) for i in range(4)]
ASKS = [{"prompt": f"Say {x}"} for x in range(12)]
CONFIG = {"kv_cache_dtype": "int8", "pipeline_parallel_size": 2}
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}


def compare_items(model, progress_file):
    """A comparison's JSON, without what names the model's folder."""
    options = {"against_quantization": "int4", "use_tqdm": False}
    found = compare(model, ITEMS, progress_file=progress_file, **options).as_json()
    return json.loads(json.dumps(found).replace(str(model), "MODEL"))


def train_head(scratch, head):
    """Train a head, or go on training it. Returns the model that it drafts for."""
    model, prompts = write_model(scratch / "small", **SMALL), write_lines(scratch / "asks", ASKS)
    flags = ("-i", prompts, "-o", head, "--max-tokens", 16, "--epochs", 150)
    with pinned.fixed_library_versions():
        in_process("train-drafter", model, *flags)
    return model


def write_heads(target, scratch):
    """Write a training that was interrupted after a few steps, and the head that it ends in."""
    step, turns = fitting.Fitter._step, iter(range(3))

    def interrupted(*arguments):
        if next(turns, None) is None:
            raise KeyboardInterrupt
        return step(*arguments)

    with (
        mock.patch.object(fitting.Fitter, "_step", interrupted),
        mock.patch.object(fitting, "SAVE_SECONDS", 0),
        contextlib.suppress(KeyboardInterrupt),
    ):
        train_head(scratch, target / "unfinished-head")
    train_head(scratch, shutil.copytree(target / "unfinished-head", target / "head"))


def write_record(model, target):
    with LLM(model, record=target / "record") as llm:
        say(llm, [*say(llm, QUESTION), {"role": "user", "content": "And?"}])
    with Server(model, "--record", target / "record") as server:
        letters = {"allowed_token_ids": LETTERS}
        first = server.json("/v1/responses", FOLLOW_UP | letters | {"input": "Hello"})
        continued = FOLLOW_UP | {"previous_response_id": first["id"]}
        second = server.json("/v1/responses", continued | {"store": False})
    (target / "responses.json").write_text(json.dumps([first, second]) + "\n")


def write_rollouts_and_trace(model, target, scratch):
    with pinned.fixed_library_versions(), LLM(model, trace_file=target / "trace.jsonl") as llm:
        llm.engine.add_request("a", "Hi", SAMPLED)
        for _ in range(4):
            llm.engine.step()
        llm.update_weights(write_trained(scratch / "later", model), running="continue")
        output = drain(llm.engine)[0]["a"]
    (target / "rollouts.jsonl").write_text("".join(rollout_lines(output, SAMPLED)))


def write_pickles(model, target):
    with pinned.fixed_library_versions(), LLM(model) as llm:
        [output] = llm.chat(QUESTION, SAMPLED, use_tqdm=False)
    objects = {"params": SAMPLED, "output": output, "config": EngineConfig(**CONFIG)}
    (target / "objects.pickle").write_bytes(pickle.dumps(objects))


def within_a_cycle(scratch, **settings):
    """A trainer that trains twice on each batch of rollouts, and saves after the first time."""
    cycle = {"num_iterations": 2, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    return trainer(write_model(scratch / "policy"), scratch, **cycle, **settings)


def write_unused_rollouts(target, scratch):
    within_a_cycle(scratch, seed=7).train()
    shutil.copy(scratch / "checkpoint-1" / "samebits_rollouts.pt", target)


def write_all(target, scratch):
    model = shutil.copytree(TINY / "ouro", scratch / "ouro")
    pinned.record(target)
    with (target / "program.txt").open("x") as printed:
        subprocess.run([sys.executable, target / "program.py", model], stdout=printed, check=True)
    batch = ("-i", target / "batch-input.jsonl", "-o", target / "batch-output.jsonl")
    in_process("run-batch", model, *batch, "--served-model-name", "m")
    write_heads(target, scratch)
    write_record(model, target)
    write_rollouts_and_trace(model, target, scratch)
    write_pickles(model, target)
    write_unused_rollouts(target, scratch)
    with pinned.fixed_library_versions():
        found = compare_items(model, target / "comparison-progress")
    (target / "comparison.json").write_text(json.dumps(found) + "\n")
    in_process("prepare", scratch / "small", "--prepared-dir", target / "prepared")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_all(Path(sys.argv[1]), Path(folder))
