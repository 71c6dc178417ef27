"""Inspect's provider `samebits`. Inspect imports this at every start, so it loads nothing yet."""

from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="samebits")
def samebits() -> type[ModelAPI]:
    from .provider import Samebits

    return Samebits
