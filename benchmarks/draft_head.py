"""Trains a draft head, and times it against no speculation on prompts that it has not seen.

The prompts are made of the tasks and subjects in prompts/draft_head.json. The held-out prompts are
other pairs of those.
"""

import argparse
import itertools
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import CACHE, HERE, SAMEBITS, SMALL
from safetensors.numpy import load_file, save_file
from speculation import race, report

from samebits import LLM
from samebits.chat.turn import ChatTurn

HELD_OUT = 32


def conversations():
    parts = json.loads((HERE / "prompts/draft_head.json").read_text())
    asks = [task.format(x) for task, x in itertools.product(parts["tasks"], parts["subjects"])]
    random.Random(0).shuffle(asks)
    return [[{"role": "user", "content": ask}] for ask in asks]


def train(model, head, prompts, flags):
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps({"messages": x}) + "\n" for x in prompts)
        file.flush()
        began = time.perf_counter()
        command = [*SAMEBITS, "train-drafter", model, "-i", file.name, "-o", head, *flags]
        subprocess.run(list(map(str, command)), check=True)
        print(f"Answering and training took {(time.perf_counter() - began) / 60:.1f} minutes")


def spoil(head, folder):
    """A head of the same cost, whose logits are shuffled."""
    tensors = load_file(head / "model.safetensors")
    tensors["lm_head.weight"] = np.random.default_rng(0).permutation(tensors["lm_head.weight"])
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(head / "config.json", folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--head", type=Path, default=CACHE / "head", help="trained if it is absent")
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--races", type=int, default=12)
    given, flags = parser.parse_known_args()
    prompts = conversations()
    if flags or not (given.head / "config.json").exists():
        train(given.model, given.head, prompts[HELD_OUT:][: given.prompts], flags)
    with tempfile.TemporaryDirectory() as folder:
        heads = {"head": given.head, "useless": spoil(given.head, Path(folder))}
        configs = {name: {"method": name} for name in ("none", "ngram")}
        configs |= {name: {"method": "eagle3", "model": str(x)} for name, x in heads.items()}
        engines = {
            name: LLM(given.model, speculative_config=x, max_model_len=1024, num_blocks=512)
            for name, x in configs.items()
        }
    intake = engines["none"].engine.intake
    asks = [
        {"prompt_token_ids": intake.check_chat(ChatTurn(messages=x), None).request.tokens}
        for x in prompts[:HELD_OUT]
    ]
    race(engines, [(asks[-1], {})], 32)
    for case, fields in {"greedy": {}, "temperature 1": {"temperature": 1}}.items():
        singles = [[(ask, fields | {"seed": i})] for i, ask in enumerate(asks[: given.races])]
        report(case, [race(engines, one, given.tokens) for one in singles])
    many = [(ask, {"temperature": 1, "ignore_eos": True}) for ask in asks[16:]]
    race(engines, many, 32)  # the weights take the form that suits this load
    report("16 streams", [race(engines, many, given.tokens) for _ in range(3)])


if __name__ == "__main__":
    main()
