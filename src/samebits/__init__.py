"""An LLM inference engine whose answers never depend on how they were scheduled."""

from importlib import import_module
from typing import TYPE_CHECKING

from .inputs import TextPrompt, TokensPrompt
from .outputs import CompletionOutput, Logprob, PoolingOutput, PoolingRequestOutput, RequestOutput
from .params import LoRARequest, PoolingParams
from .sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from .version import VERSION as __version__

if TYPE_CHECKING:
    from .async_llm import AsyncLLM
    from .async_llm import AsyncLLM as AsyncLLMEngine
    from .comparison.run import compare
    from .engine_args import AsyncEngineArgs, EngineArgs
    from .llm import LLM
else:

    def __getattr__(name):
        """Import the engine on first use, so that `samebits --help` need not wait for it."""
        name = "AsyncLLM" if name == "AsyncLLMEngine" else name
        modules = {"LLM": ".llm", "AsyncLLM": ".async_llm", "compare": ".comparison.run"}
        modules |= dict.fromkeys(("EngineArgs", "AsyncEngineArgs"), ".engine_args")
        if module := modules.get(name):
            return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "compare",
]
