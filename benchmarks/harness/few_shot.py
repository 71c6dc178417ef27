"""A made-up few-shot task for both harnesses: 25 worked sums, and then 100 questions."""

import random

SHOTS, QUESTIONS = 25, 100


def sums():
    chance, pairs = random.Random(0), [(a, b) for a in range(12) for b in range(12)]
    for a, b in chance.sample(pairs, SHOTS + QUESTIONS):
        choices = chance.sample([a + b + offset for offset in (0, 1, 2, 10)], 4)
        text = f"Question: What is {a} plus {b}?\nAnswer:"
        yield {"text": text, "choices": list(map(str, choices)), "label": choices.index(a + b)}


def dataset(**_):
    from datasets import Dataset

    rows = list(sums())
    return {"train": Dataset.from_list(rows[:SHOTS]), "test": Dataset.from_list(rows[SHOTS:])}
