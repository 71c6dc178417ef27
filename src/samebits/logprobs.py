"""vLLM's module of logprob types."""

from .outputs import Logprob, Logprobs

SampleLogprobs = list[Logprobs]
PromptLogprobs = list[Logprobs | None]

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]
