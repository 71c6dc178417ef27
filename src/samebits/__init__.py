"""An LLM inference engine whose answers never depend on how they were scheduled."""

from .llm import LLM
from .outputs import CompletionOutput, Logprob, RequestOutput
from .params import SamplingParams, StructuredOutputsParams
from .version import VERSION as __version__

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "__version__",
]
