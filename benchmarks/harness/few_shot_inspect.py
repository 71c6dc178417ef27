"""The task of `few_shot.py`, for Inspect. The model writes each answer."""

from few_shot import SHOTS, sums
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import match


@task
def few_shot():
    pairs = [(row["text"], row["choices"][row["label"]]) for row in sums()]
    shots = "".join(f"{text} {answer}\n\n" for text, answer in pairs[:SHOTS])
    samples = [Sample(input=shots + text, target=answer) for text, answer in pairs[SHOTS:]]
    config = GenerateConfig(temperature=0, max_tokens=16)
    return Task(samples, scorer=match(numeric=True), config=config)
