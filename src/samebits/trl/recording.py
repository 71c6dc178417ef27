"""Finds the sampling masks of what a `rollout_func` returns, from what it asked the engine."""

from collections import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..intake.checked import Checked, CheckedRequest
from ..llm import LLM
from ..outputs import CompletionOutput
from ..params import SamplingParams

# These fields change the distribution in ways that no sampling mask shows.
UNSEEN_BY_THE_POLICY = "presence_penalty frequency_penalty logit_bias bad_words min_tokens"
UNMASKED = [-1]  # TRL's padding, which the policy takes for a mask that allows every token


def is_truncated(params: SamplingParams) -> bool:
    return (params.top_k or 0) > 0 or params.top_p < 1 or params.min_p > 0


def require_on_policy(params: SamplingParams, temperature: float) -> None:
    """Refuse settings under which the policy's logprobs would not be the rollout's."""
    names = [name for name in UNSEEN_BY_THE_POLICY.split() if getattr(params, name)]
    names += ["repetition_penalty"] * (params.repetition_penalty != 1)
    names += ["a temperature other than the trainer's"] * (params.temperature != temperature)
    if (params.structured_outputs or params.allowed_token_ids) and not is_truncated(params):
        names.append("a constraint outside trainer.generate")
    if names:
        raise ValueError(
            f"with {' and '.join(names)}, rollouts would not come from the policy that is trained"
        )


class Sample(NamedTuple):
    params: SamplingParams
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    masks: abc.Sequence[list[int]] | None

    @classmethod
    def of(cls, params: SamplingParams, prompt: list[int], choice: CompletionOutput) -> "Sample":
        scored = zip(choice.token_ids, choice.logprobs or (), strict=False)
        logprobs = [entries[token].logprob for token, entries in scored]
        masks = choice.sampling_mask.token_ids if choice.sampling_mask else None
        return cls(params, prompt, list(choice.token_ids), logprobs, masks)


class RecordedSamples:
    def __init__(self, temperature: float) -> None:
        self._temperature, self.samples = temperature, list[Sample]()

    def masks(
        self, prompts: list[list[int]], completions: list[list[int]], are_own: list[Any] | None
    ) -> list[list[list[int]]] | None:
        """A mask for each completion token. `are_own` is 0 where an environment wrote the token."""
        found = []
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            known = dict(self._masks_within([*prompt, *completion], len(prompt)))
            is_own = are_own[index] if are_own else [1] * len(completion)
            places = [len(prompt) + at for at, is_sampled in enumerate(is_own) if is_sampled]
            if not known.keys() >= set(places) and any(x.masks for x in self.samples):
                raise ValueError(
                    "under top-k, top-p or min-p, a rollout_func must return the token ids that "
                    "trainer.llm was given and gave back, and mark any others 0 in env_mask"
                )
            found.append([known.get(len(prompt) + at, UNMASKED) for at in range(len(completion))])
        return (
            found
            if any(mask != UNMASKED for completion_masks in found for mask in completion_masks)
            else None
        )

    def _masks_within(self, sequence: list[int], start: int) -> Iterator[tuple[int, list[int]]]:
        """The (position, mask) pairs of the recorded samples that a sequence holds from `start` on.

        The last sample may be cut short.
        """
        for sample in self.samples:
            first, tokens = len(sample.prompt), list(sample.tokens)
            held = sequence[first : first + len(tokens)]
            is_held = held and held == tokens[: len(held)] and sequence[:first] == sample.prompt
            if is_held and first >= start:
                require_on_policy(sample.params, self._temperature)
                yield from enumerate((sample.masks or [UNMASKED] * len(held))[: len(held)], first)


class RecordingLLM(LLM):
    recorded: RecordedSamples | None = None

    def _run(self, checked: abc.Sequence[Checked], use_tqdm: bool) -> list[Any]:
        outputs = super()._run(checked, use_tqdm)
        for request, output in zip(checked, outputs, strict=True):
            if self.recorded and isinstance(request, CheckedRequest):
                given = (request.params, request.tokens)
                self.recorded.samples += [Sample.of(*given, choice) for choice in output.outputs]
        return outputs
