"""Runs the GRPO example and draws docs/grpo.png. Give it the folder of an earlier run, and it
says whether the weights are the same.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from safetensors.torch import load_file

from samebits.trl import GRPOTrainer

ROOT = Path(__file__).parent.parent
sys.path[0] = str(ROOT / "examples")
import grpo  # noqa: E402

EVERY = 4  # steps, since bfloat16 is slow on most CPUs


class Watched(GRPOTrainer):
    """Scores some of the same rollouts as a stock trainer would, in bfloat16."""

    def _compute_loss(self, model, inputs):
        if self.state.global_step % EVERY == 0:
            gaps = torch.cat([self.gaps_of(inputs, row) for row in range(4)])
            self._log_metric("stock_gap", gaps.mean().item())
        return super()._compute_loss(model, inputs)

    @torch.no_grad()
    def gaps_of(self, inputs, row):
        prompt, answer = (
            inputs[f"{part}_ids"][row][inputs[f"{part}_mask"][row].bool()]
            for part in ("prompt", "completion")
        )
        with torch.autocast("cpu", torch.bfloat16):
            logits = self.model(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.float().log_softmax(-1)[range(len(answer)), answer]
        return (logprobs - inputs["sampling_per_token_logps"][row, : len(answer)]).abs()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", nargs="?", type=Path)
    earlier, began = parser.parse_args().earlier, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Watched(grpo.MODEL, grpo.reward, grpo.settings(folder), grpo.questions())
        trainer.train()

    def series(name):
        return zip(
            *((x["step"], x[name]) for x in trainer.state.log_history if name in x), strict=True
        )

    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    left.plot(*series("reward"))
    left.set(title="Mean reward", xlabel="Step")
    right.plot(*series("stock_gap"), "o-", color="C1", label="transformers in bfloat16")
    right.plot(*series("sampling/sampling_logp_difference/mean"), color="C0", label="samebits")
    right.set(title="Mean logprob gap, trainer against rollout", xlabel="Step")
    right.legend()
    plt.savefig(ROOT / "docs/grpo.png", dpi=100)
    print(f"Minutes: {(time.perf_counter() - began) / 60:.1f}")
    for name in ("reward", "stock_gap", "sampling/sampling_logp_difference/max"):
        _, values = series(name)
        print(
            f"{name}: first five {sum(values[:5]) / 5:.4f}, last five {sum(values[-5:]) / 5:.4f}, most {max(values):.4f}"
        )
    if earlier:
        now, then = trainer.model.state_dict(), load_file(earlier / "model.safetensors")
        print("The same weights:", all(torch.equal(now[name], x) for name, x in then.items()))


if __name__ == "__main__":
    main()
