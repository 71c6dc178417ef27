"""Counts what a device is asked to do."""

from collections import Counter


def watch(backend):
    """Counts launches by kernel, captures, replays, and transfers in each direction."""
    seen, queue = Counter(), backend._queue
    launch, capture = queue.device.launch, queue.device.capture
    send, receive = queue._send, queue._receive

    def counted(name, function):
        return lambda *given: seen.update([name]) or function(*given)

    def launching(kernel, *arguments, **named):
        seen[kernel.__name__] += 1
        launch(kernel, *arguments, **named)

    def capturing(work):
        replay, results = capture(work)
        return counted("replays", replay), results

    queue.device.launch, queue.device.capture = launching, counted("captures", capturing)
    queue._send, queue._receive = counted("sent", send), counted("received", receive)
    return seen


def backend_of(llm):
    return llm.engine.parts.executor.runner.backend
