"""Asynchronous RL: updates land in the middle of rollouts, and an audit confirms every segment.

    pip install ".[torch]" && python examples/async_rl.py OUTPUT_FOLDER

The model learns to write digits. Only its last two layers are trained, to keep checkpoints small.
"""

import argparse
import asyncio
import itertools
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from samebits import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from samebits.rollouts import rollout_lines
from samebits.torch import Policy

TOPICS = ("The sea", "A city", "My friend", "The war", "This book", "The year")
CLIP = 2.0  # the largest importance ratio


def reward(choice):
    return sum(map(str.isdigit, choice.text)) / max(len(choice.text), 1)


def learn(policy, optimiser, group):
    """One step on a group. Older weights made its tokens, so each is weighed by its ratio."""
    choices, rewards = group.outputs, torch.tensor(list(map(reward, group.outputs)))
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    sequences = [group.prompt_token_ids + choice.token_ids for choice in choices]
    now = policy.logprobs(sequences, completion_lengths=[len(x.token_ids) for x in choices])
    loss = 0
    for choice, logprobs, advantage in zip(choices, now, advantages, strict=True):
        sampled = zip(choice.token_ids, choice.logprobs, strict=True)
        then = torch.tensor([entries[token].logprob for token, entries in sampled])
        ratios = (logprobs.detach() - then).exp().clamp(max=CLIP)
        loss -= advantage * (ratios * logprobs).mean() / len(choices)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return rewards.mean().item()


async def roll_out(engine, groups, length, log):
    """Sample one group after another, and never wait for the trainer."""
    for name in itertools.count():
        params = SamplingParams(n=8, max_tokens=length, logprobs=0, seed=name, ignore_eos=True)
        params.output_kind = RequestOutputKind.FINAL_ONLY
        async for group in engine.generate(TOPICS[name % len(TOPICS)], params, str(name)):
            log.writelines(rollout_lines(group, params))
            groups.put_nowait(group)


async def train(model, folder, steps, length, rate):
    policy = Policy(LLM(model, threads=1))
    parameters = dict(policy.model.named_parameters())
    last = max(int(name.split(".")[2]) for name in parameters if ".layers." in name)
    prefixes = (f"model.layers.{last}.", f"model.layers.{last - 1}.")
    for name, parameter in parameters.items():
        parameter.requires_grad_(name.startswith(prefixes))
    trained = {name: x for name, x in parameters.items() if x.requires_grad}
    optimiser, rewards, mixed = torch.optim.Adam(trained.values(), rate), [], 0

    with AsyncLLM(model, threads=1) as engine, open(folder / "rollouts.jsonl", "w") as log:
        groups = asyncio.Queue()
        sampling = asyncio.create_task(roll_out(engine, groups, length, log))
        for step in range(1, steps + 1):
            group = await groups.get()
            while not groups.empty():  # dropping the others keeps the trainer from falling behind
                groups.get_nowait()
            mixed += sum(len(choice.segments) > 1 for choice in group.outputs)
            rewards.append(await asyncio.to_thread(learn, policy, optimiser, group))
            await engine.update_weights(trained, running="continue")
            (checkpoint := folder / f"step-{step:03}").mkdir(exist_ok=True)
            save_file(trained, checkpoint / "model.safetensors")
            print(f"Step {step}: reward {rewards[-1]:.3f}", flush=True)
        sampling.cancel()
    first, final = (statistics.fmean(x) for x in (rewards[: steps // 4], rewards[-(steps // 4) :]))
    print(f"The reward went from {first:.3f} to {final:.3f}; {mixed} rollouts span an update.")
    return [folder / f"step-{step:03}" for step in range(1, steps + 1)]


def main(folder, model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=32, length=24, rate=1e-3):
    Path(folder).mkdir(parents=True, exist_ok=True)
    checkpoints = asyncio.run(train(model, Path(folder), steps, length, rate))
    audit = ["audit", model, "--rollouts", Path(folder, "rollouts.jsonl")]
    subprocess.run(
        [sys.executable, "-m", "samebits", *audit, "--checkpoints", *checkpoints], check=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
