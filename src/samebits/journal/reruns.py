"""A recorded step, asked again: in this process, or as the body of a server's /replay."""

from dataclasses import replace
from typing import NamedTuple

from ..intake.checked import CheckedRequest
from ..intake.intake import Intake
from ..params import SamplingParams
from .steps import Json, Step

EXTRA_TOKENS = 64  # how far a replay may run past the recorded answer


class Rerun(NamedTuple):
    source: Json
    params: Json
    adapter: str | None  # the digest of the adapter that answered
    drafts: list[list[int]]  # the recorded answers, which make a replay as fast as a prefill
    longest: int | None  # cuts each answer at so many tokens
    model: str | None = None  # the name that the recorded request asked for

    @classmethod
    def of(cls, step: Step, source: Json | None = None) -> "Rerun":
        """The step with its own noise. With another `source`, its answer may run to any length."""
        drafts = [answer.token_ids for answer in step.answers]
        return cls(
            source=source or step.source,
            params=step.params | {"noise_key": step.noise_key, "noise_offset": step.noise_offset},
            adapter=step.setup.parts["adapter"],
            model=(step.request or {}).get("model"),
            drafts=drafts,
            longest=None if source else max(map(len, drafts)) + EXTRA_TOKENS,
        )

    def check(self, intake: Intake, params: SamplingParams) -> CheckedRequest:
        request = intake.check_source(self.source, params)
        request = replace(request, predictions=tuple(map(intake.predicted_tokens, self.drafts)))
        limit = params.max_tokens
        if self.longest is None or (limit is not None and limit <= self.longest):
            return request
        # This comes after the check, since `max_tokens` can decide where a prompt is truncated.
        longest = max(self.longest, params.min_tokens)
        return replace(request, params=replace(request.params, max_tokens=longest))
