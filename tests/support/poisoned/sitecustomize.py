"""With this folder on PYTHONPATH, an engine has bugs that certain prompts set off."""

from samebits.engine.request import Request
from samebits.execution.executor import Executor

run, build = Executor.run, Request.__init__


def failing_run(self, spans, *others):
    if any(span.seq.tokens[:3].tolist() == [66] * 3 for span in spans):
        raise ValueError("a bug in the step")
    return run(self, spans, *others)


def failing_build(self, request_id, checked, *others):
    if checked.tokens[:3] == [77] * 3:
        raise ValueError("a bug in the request")
    build(self, request_id, checked, *others)


Executor.run, Request.__init__ = failing_run, failing_build
