"""The requests that an engine holds, from their submission until their last output is returned."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from ..outputs import PoolingRequestOutput, RequestOutput
from ..scheduling.sequence import Sequence
from ..util.interrupts import HeldInterrupts
from .choices import Choice
from .pooling_request import PoolingRequest
from .request import Request

AnyRequest: TypeAlias = Request | PoolingRequest
AnyOutput: TypeAlias = RequestOutput | PoolingRequestOutput


class OpenRequests:
    def __init__(self) -> None:
        self.by_id: dict[str, AnyRequest] = {}
        self.choices: dict[Sequence, Choice] = {}  # only unfinished choices
        self.with_output: dict[str, AnyRequest] = {}  # requests whose new output is uncollected

        # Called with each request that ends, before its last output is returned.
        self.on_end: Callable[[AnyRequest], None] = lambda request: None

    def check_new(self, requests: Iterable[AnyRequest]) -> None:
        if used := next((x for x in requests if x.id in self.by_id), None):
            raise ValueError(f"duplicate request id {used.id!r}: that request is unfinished")

    def add(self, request: AnyRequest) -> list[Choice]:
        """Hold a request, and return its unfinished choices."""
        self.by_id[request.id] = request
        choices: list[Choice] = [choice for choice in request.choices if not choice.done]
        self.choices |= {choice.seq: choice for choice in choices}
        return choices

    def choices_of(self, request_ids: Iterable[str]) -> list[Choice]:
        """The unfinished choices of these requests. Unknown ids are ignored."""
        requests = filter(None, map(self.by_id.get, dict.fromkeys(request_ids)))
        return [x for request in requests for x in request.choices if x.seq in self.choices]

    def forget(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.with_output.pop(request_id, None)
            if request := self.by_id.pop(request_id, None):
                self.on_end(request)

    def collect(self, request_ids: Iterable[str] | None = None) -> list[AnyOutput]:
        """The new outputs of these requests, or of all. A finished request is then forgotten."""
        ids = self.with_output if request_ids is None else request_ids
        with HeldInterrupts():
            outputs = [self.with_output[request_id].output() for request_id in ids]
        for output in outputs:
            del self.with_output[output.request_id]
            if output.finished:
                self.on_end(self.by_id.pop(output.request_id))
        return outputs
