"""An LLM inference engine whose answers never depend on how they were scheduled."""

from typing import TYPE_CHECKING

from .outputs import CompletionOutput, Logprob, RequestOutput
from .params import SamplingParams, StructuredOutputsParams
from .version import VERSION as __version__

if TYPE_CHECKING:
    from .llm import LLM
else:

    def __getattr__(name):
        """The engine is imported on first use, so that `samebits --help` need not wait for it."""
        if name != "LLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .llm import LLM

        return LLM


__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "__version__",
]
