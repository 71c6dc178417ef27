"""GRPO on SmolLM2-135M, which learns to answer a sum with only its number.

    pip install ".[trl]" && python examples/grpo.py OUTPUT_FOLDER

Only the import of GRPOTrainer differs from a script for TRL.
"""

import argparse
import re

from datasets import Dataset
from trl import GRPOConfig

from samebits.trl import GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def questions():
    pairs = [(a, b) for a in range(1, 13) for b in range(1, 13)]
    prompts = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    return Dataset.from_dict({"prompt": prompts, "total": [str(a + b) for a, b in pairs]})


def reward(completions, total, **_):
    """Half is for ending on the right number, and up to half more for wasting no words on it."""
    rewards = []
    for [message], right in zip(completions, total, strict=True):
        text = message["content"]
        is_right = re.findall(r"\d+", text)[-1:] == [right]
        rewards.append(0.5 + 0.5 * len(right) / len(text) if is_right else 0.0)
    return rewards


def settings(folder, **changes):
    usual = {
        "max_steps": 40,
        "learning_rate": 2e-5,
        "per_device_train_batch_size": 16,
        "num_generations": 8,
        "max_completion_length": 32,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    return GRPOConfig(folder, **usual | changes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="GRPO on sums")
    parser.add_argument("folder")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=40)
    given = parser.parse_args()
    args = settings(given.folder, max_steps=given.steps)
    trainer = GRPOTrainer(given.model, reward, args, questions())
    trainer.train()
    trainer.save_model()
    trainer.save_state()
