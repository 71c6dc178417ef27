"""/v1/replay: answers a recorded step again, for `samebits replay --url` and `fork --url`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ...journal.describing import describe_setup, describe_step
from ...journal.reruns import Rerun
from ...util.fields import PositiveInt
from ...worker.messages import Delta, generated
from ..limits import MAX_CHOICES, MAX_MESSAGES
from .bodies import Body, Integers, LogprobCount, Objects, Strings
from .common import Api
from .encoding import Json
from .forms import check_schema_size
from .generation import Generation
from .served import Served


class Rules(Body, extra="forbid"):
    tool_choice: Literal["none", "auto", "required"] | None
    function: str | None
    parallel_calls: bool


class Turn(Body, extra="forbid"):
    messages: Annotated[Objects, Field(max_length=MAX_MESSAGES)]
    tools: Objects | None
    template: str | None
    template_variables: dict[str, Any] | None
    add_special_tokens: bool
    continue_final_message: bool
    reply: Rules | None
    shows_tags: bool
    time: str


class Prompt(Body, extra="forbid"):
    text: str
    token_ids: Integers | None = None
    images: Strings
    add_special_tokens: bool = True


class ReplayRequest(Generation):
    """A `Rerun`, whose parameters stand at the top, as on the other routes."""

    source: Turn | Prompt
    adapter: str | None = None
    drafts: Annotated[list[Integers], Field(max_length=MAX_CHOICES)] | None = None
    longest: PositiveInt | None = None
    logprobs: LogprobCount | None = None
    stream: Literal[False] | None = None


class Replay(Api):
    body_type = ReplayRequest
    id_prefix, reports_errors = "replay-", True

    def __init__(self, served: Served, body: ReplayRequest) -> None:
        name = served.intake.info.adapter_named(body.adapter)
        super().__init__(served, body.model_copy(update={"model": name}) if name else body)
        if isinstance(turn := body.source, Turn):
            served.check_template(turn.template)
            check_schema_size("tools", turn.tools)
        source = body.source.model_dump(exclude_unset=True)
        rerun = Rerun(source, {}, body.adapter, body.drafts or [], body.longest)
        # The recorded parameters are whole, so this model's defaults must not be added.
        params = body.sampling({}, max_tokens=body.max_tokens, logprobs=body.logprobs)
        self._request = rerun.check(self.intake, params)
        self.requests = [self._request]

    def whole(self, deltas: list[Delta]) -> Json:
        request, info = self._request, self.served.intake.info
        if info.fingerprint_with(request.adapter) != self.fingerprint:  # an update has followed
            info = self.intake.info
        setup = replace(describe_setup(info, request), updates=[], adapter=None)
        choices = generated(deltas, request.choices)
        step = describe_step(self.intake, request, setup, choices, deltas[0].prompt_logprobs)
        return step.as_json()
