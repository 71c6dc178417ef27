"""Streams that are silent, that nobody reads, or that outlast the server."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import write_model
from support.serving import HI, Server, wait_for

from samebits.server import streaming
from samebits.server.api.chat import Chat
from samebits.util.cancellation import stop_if_cancelled, to_cancellable_thread

LENGTH = 200_000
ENDLESS = {"max_tokens": LENGTH // 2, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=LENGTH)


def test_a_silent_chat_gets_comments(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.001)

    async def first_events():
        async def never():
            yield await asyncio.Event().wait()

        events = aiter(streaming.EventStream(Chat.__new__(Chat), never(), lambda: None, None, None))
        return [await anext(events) for _ in range(2)]

    assert asyncio.run(first_events()) == [b": keep-alive\n\n"] * 2


@pytest.mark.full
def test_a_stream_that_is_never_read_is_ended_at_its_backlog(roomy):
    body = ENDLESS | {"messages": HI, "n": 64, "logprobs": True, "top_logprobs": 20}
    with Server(roomy) as server, server.send("/v1/chat/completions", body) as connection:
        wait_for(lambda: server.metric("generation_tokens_total"))
        server.wait_until_idle()
        assert server.metric("generation_tokens_total") < 40_000
        lines = iter(connection.makefile("rb"))
        assert b"unread, so the request was ended" in next(x for x in lines if b'{"error"' in x)
        assert server.complete("a", max_tokens=1).choices


@pytest.mark.full
def test_requests_that_outlast_the_shutdown_timeout_get_errors_in_their_apis_shape(roomy):
    requests = [
        ("/v1/chat/completions", ENDLESS | {"messages": HI}),
        ("/v1/responses", ENDLESS | {"input": "a"}),
        ("/v1/messages", ENDLESS | {"messages": HI}),
        ("/v1/completions", ENDLESS | {"prompt": "a", "stream": False}),
    ]
    with Server(roomy, "--shutdown-timeout", 1) as server, ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(server.fetch, *request) for request in requests]
        wait_for(lambda: server.metric("num_requests_running") == 4)
        server.process.send_signal(signal.SIGTERM)
        chat, response, message, (status, headers, whole) = (x.result() for x in replies)
        assert server.process.wait(60) == 0 and "ERROR" not in server.log

    def last_event(reply, back=1):
        return json.loads(reply[2].split("data: ")[-back])

    assert "--shutdown-timeout" in last_event(chat, 2)["error"]["message"]
    assert last_event(response)["type"] == "response.failed"
    assert last_event(message)["error"]["type"] == "overloaded_error"
    assert (status, headers["Retry-After"], json.loads(whole)["error"]["code"]) == (503, "1", "503")


def test_checking_stops_when_its_request_is_cancelled(llm):
    begun, ended, read = threading.Event(), threading.Event(), []

    def check_many():
        try:
            for _ in range(10**7):
                read.append(llm.engine.intake.check("a", None))
                begun.set()
        finally:
            ended.set()

    async def leave():
        task = asyncio.create_task(to_cancellable_thread(check_many))
        await asyncio.to_thread(begun.wait)
        task.cancel()
        await asyncio.to_thread(ended.wait)

    asyncio.run(leave())
    assert len(read) < 10**5
    stop_if_cancelled()  # it concerns no other thread
