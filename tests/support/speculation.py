"""Engines that speculate, and counts of what they drafted."""

from samebits import LLM

from .driving import (
    drain,
    ids,
)


def drafting(method, most=4, **options):
    return {"method": method, "num_speculative_tokens": most, "adaptive": False} | options


def twin(folder, most=4, **options):
    """Drafts with the target's own weights, so only a fault can get a draft rejected."""
    return LLM(folder, speculative_config=drafting("draft_model", most, model=folder), **options)


def speculate(llm, prompt, params):
    """The output, and how many tokens were drafted and accepted."""
    llm.engine.add_request("r", prompt if isinstance(prompt, str) else ids(prompt), params)
    outputs, steps = drain(llm.engine)
    return outputs["r"], sum(x.drafted for x in steps), sum(x.accepted for x in steps)
