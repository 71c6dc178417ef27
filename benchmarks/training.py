"""What training costs on SmolLM2-135M: an update, the policy, a GRPO step and an adapter.

Each figure is a ratio of the medians of alternating runs.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import trl
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from samebits import LLM, LoRARequest, SamplingParams
from samebits.torch import Policy
from samebits.trl import GRPOTrainer

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import grpo

MODEL = grpo.MODEL


def compare(title, rounds, **runs):
    """The first of each is a warm-up. A run may return its own seconds."""
    times = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            began = time.perf_counter()
            own = run()
            times[name].append(own if isinstance(own, float) else time.perf_counter() - began)
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    first = next(iter(medians.values()))
    print(title, *(f"{name} {x:.3f} s ({x / first:.2f}x)" for name, x in medians.items()), sep="; ")


def module(dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def update():
    llm, narrow, wide = LLM(MODEL), module(torch.bfloat16), module()
    folder = llm.engine.parts.weights.loader.checkpoint.origin.folder
    compare(
        "Update",
        7,
        load=lambda: LLM(folder).close(),
        bfloat16=lambda: llm.update_weights(narrow.state_dict()),
        float32=lambda: llm.update_weights(wide.state_dict()),
        folder=lambda: llm.update_weights(folder),
    )


def policy():
    model, tokens = module().train(), torch.randint(49152, (8, 129))
    exact = Policy(LLM(MODEL), model)

    def theirs():
        model.zero_grad()
        logits = model(tokens[:, :-1], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()

    def ours(recompute):
        model.zero_grad()
        exact.recompute = recompute
        torch.cat(exact.logprobs(tokens)).mean().backward()

    runs = {"policy": lambda: ours(False), "recomputing": lambda: ours(True)}
    compare("Forward and backward of 8 x 128 tokens", 3, transformers=theirs, **runs)


class Clock(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.began


def step():
    """Time the example's first step in both trainers.

    Completions have their full length, for equal work.
    """

    def run(kind, full_length):
        with tempfile.TemporaryDirectory() as folder:
            args = grpo.settings(folder, max_steps=1, bf16=False, logging_strategy="no")
            args.generation_kwargs = full_length
            trainer = kind(MODEL, grpo.reward, args, grpo.questions(), callbacks=[clock := Clock()])
            trainer.train()
        return clock.seconds

    ours, theirs = (
        lambda: run(GRPOTrainer, {"ignore_eos": True, "stop_token_ids": []}),
        lambda: run(trl.GRPOTrainer, {"min_new_tokens": 32}),
    )
    compare("A GRPO step in float32", 2, samebits=ours, trl=theirs)


def adapter():
    llm = LLM(MODEL, speculative_config={"method": "none"})

    def decode(streams, lora):
        params = SamplingParams(temperature=0, max_tokens=65, ignore_eos=True)
        for stream in range(streams):
            llm.engine.add_request(str(stream), [5 + stream], params, lora_request=lora)
        llm.engine.step()
        began = time.perf_counter()
        while llm.engine.has_unfinished_requests():
            llm.engine.step()
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(module(torch.bfloat16), config).save_pretrained(folder)
        lora = LoRARequest("a", 1, folder)
        for streams in (1, 4, 16):
            runs = {
                "base": lambda n=streams: decode(n, None),
                "adapted": lambda n=streams: decode(n, lora),
            }
            compare(f"Decode of {streams} with rank 16 on every linear module", 7, **runs)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (update, policy, step, adapter)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
