"""How many fewer samples a comparison needs because its two sides share their noise.

The items are made-up sums. Each change is compared twice: under shared noise, and with B's scores
taken from a run under another seed. The ratio of the variances is the ratio of the samples needed.
"""

import argparse
import random

import numpy as np
from common import SMALL

from samebits import compare

FORMS = ("Q: What is {} + {}?\nA:", "Q: So what is {} + {}?\nA:")


def items(form, count):
    chance = random.Random(0)
    for index in range(count):
        shots = [(chance.randrange(10), chance.randrange(10)) for _ in range(3)]
        text = "".join(f"{FORMS[0].format(a, b)} {a + b}\n" for a, b in shots[:-1])
        body = {"prompt": text + form.format(*shots[-1]), "max_tokens": 4, "stop": "\n"}
        body["temperature"] = 0.7
        yield {
            "custom_id": str(index),
            "url": "/v1/completions",
            "body": body,
            "expected": sum(shots[-1]),
        }


def scores(comparison):
    """[side, item, sample]"""
    each = [[sample.scores for sample in item.samples] for item in comparison.results]
    return np.moveaxis(np.array(each), -1, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--samples", type=int, default=8)
    given = parser.parse_args()
    first, reworded = (list(items(form, given.items)) for form in FORMS)
    changes = {name: {"against_quantization": name} for name in ("int8", "int4")}
    changes["a longer question"] = {"against_input": reworded}
    for name, change in changes.items():
        options = change | {"samples": given.samples, "use_tqdm": False}
        (a, b), (other_a, other_b) = (
            scores(compare(given.model, first, seed=seed, **options)) for seed in (0, 1)
        )
        paired, apart = np.stack([b - a, other_b - other_a]), np.stack([other_b - a, b - other_a])
        of_one_sample = apart.var() / paired.var()
        of_noise = apart.var(-1, ddof=1).mean() / paired.var(-1, ddof=1).mean()
        print(
            f"{name}: scores {a.mean():.2f} and {b.mean():.2f}. Unpaired needs {of_one_sample:.1f}x "
            f"the items at one sample each, or {of_noise:.1f}x the samples of the same items",
            flush=True,
        )


if __name__ == "__main__":
    main()
