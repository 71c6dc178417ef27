"""Answers a dataset of prompts on several Ray workers, with the bits that one `LLM` gives.

pip install ".[ray]" "ray[data]" && python examples/ray_data.py [MODEL]
"""

import sys

import ray

from samebits import LLM, SamplingParams

WORKERS, CORES_EACH = 2, 1


class Generate:
    """A stage for `map_batches`. Each row has a `prompt` and a `seed`.

    The seed comes with the row, so an answer does not depend on which worker gets it.
    """

    def __init__(self, model, **sampling):
        self.llm, self.sampling = LLM(model, threads=CORES_EACH), sampling

    def __call__(self, batch):
        params = [SamplingParams(seed=seed, logprobs=0, **self.sampling) for seed in batch["seed"]]
        outputs = self.llm.generate(batch["prompt"], params, use_tqdm=False)
        return batch | {
            "text": [output.outputs[0].text for output in outputs],
            "logprob": [output.outputs[0].cumulative_logprob for output in outputs],
            "fingerprint": [output.fingerprint for output in outputs],
        }


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    rows = [{"prompt": f"The number {seed % 8} is", "seed": seed} for seed in range(32)]
    answered = ray.data.from_items(rows).map_batches(
        Generate,
        fn_constructor_kwargs={"model": model, "max_tokens": 8},
        compute=ray.data.ActorPoolStrategy(size=WORKERS),
        num_cpus=CORES_EACH,
        batch_size=8,
    )
    found = sorted(answered.take_all(), key=lambda row: row["seed"])

    alone = Generate(model, max_tokens=8)({key: [row[key] for row in rows] for key in rows[0]})
    assert all([row[key] for row in found] == alone[key] for key in alone)
    print(f"{len(found)} answers have the bits of one LLM")


if __name__ == "__main__":
    main(*sys.argv[1:])
