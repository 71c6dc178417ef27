"""Records the requests of an engine in this process."""

from ..engine.core import Engine
from ..engine.open_requests import AnyRequest
from ..engine.request import Request
from .describing import describe_request, first_fingerprint
from .recorder import Recorder


def record_engine(engine: Engine, recorder: Recorder) -> None:
    intake = engine.intake  # the hooks must not keep a dropped engine alive

    def record(request: AnyRequest) -> None:
        if isinstance(request, Request) and request.checked.source and request.fingerprint:
            first = first_fingerprint([choice.generated() for choice in request.choices])
            setup = recorder.setup_of(request.checked, first or request.fingerprint)
            recorder.record(describe_request(intake, request, setup))

    recorder.note(engine.info)
    engine.updates.on_change, engine.requests.on_end = recorder.note, record
