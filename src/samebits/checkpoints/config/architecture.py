"""The model class that config.json names, split into a body and a head."""

import re
from typing import NamedTuple

from .settings import Settings

GENERATING_HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
CLASSIFYING_HEADS = ("ForSequenceClassification", "ForTokenClassification")
HEADS = (*GENERATING_HEADS, *CLASSIFYING_HEADS, "ForMaskedLM", "ForPreTraining")


class Architecture(NamedTuple):
    """A model class's name and parts.

    `Qwen3ForCausalLM` has the body `Qwen3` and the head `ForCausalLM`.
    """

    name: str  # empty if config.json names none
    body: str
    head: str | None  # None for a bare body, and for a head that is not known

    def is_bare_body_of(self, model_type: object) -> bool:
        """Whether this class is the model type's body without any head, such as Qwen3Model."""
        return self.name.lower().replace("_", "") == re.sub("[_-]", "", f"{model_type}model")


def parse_class(name: str) -> Architecture:
    head = next((head for head in HEADS if head in name), None)
    return Architecture(name, name.replace(head or "", "").removesuffix("Model"), head)


def read_architecture(config: Settings) -> Architecture:
    """The first listed class that has a known head, or else the first class."""
    listed = config.get("architectures") or [""]
    classes = [parse_class(str(x)) for x in (listed if isinstance(listed, list) else [listed])]
    return next((x for x in classes if x.head), classes[0])
