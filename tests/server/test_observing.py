"""What an operator sees: the log, request ids, metrics and traces."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from prometheus_client.parser import text_string_to_metric_families
from support.agents import user
from support.checkpoints import write_model
from support.serving import Server, wait_for

SECRET, LENGTH = "my-secret-words", 100_000
TRACE, PARENT = "ab" * 16, "cd" * 8


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context=None):
        scopes = (x for resource in request.resource_spans for x in resource.scope_spans)
        self.spans += [span for scope in scopes for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def span_of(self, request_id):
        """A request's span and its attributes, once it has arrived."""
        for span in self.spans:
            found = {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in span.attributes}
            if found["samebits.request.id"] == request_id:
                return span, found


@pytest.fixture(scope="module")
def collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            assert self.path == "/v1/traces"
            collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        collector.url = f"http://127.0.0.1:{listener.server_port}/v1/traces"
        yield collector
        listener.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    folder = write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=LENGTH)
    flags = ["--log-format", "json", "--otlp-traces-endpoint", collector.url]
    with Server(folder, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "10"}) as started:
        yield started
        assert SECRET not in started.log and SECRET not in str(collector.spans)


def lines_of(server, **wanted):
    lines = map(json.loads, server.log.splitlines())
    return [line for line in lines if wanted.items() <= line.items()]


def counted(server, **labels):
    families = text_string_to_metric_families(server.fetch("/metrics")[2])
    samples = (x for f in families for x in f.samples if x.name == "samebits:http_requests_total")
    return sum(x.value for x in samples if labels.items() <= x.labels.items())


def test_each_request_has_one_line_that_agrees_with_its_response(server):
    reply = server.chat(user(SECRET), max_tokens=5, ignore_eos=True, seed=7)
    [line] = wait_for(lambda: lines_of(server, id=reply._request_id))
    expected = {"route": "/v1/chat/completions", "status": 200, "model": "m", "seed": 7}
    expected |= {"prompt_tokens": reply.usage.prompt_tokens, "completion_tokens": 5}
    assert expected.items() <= line.items() and line["fingerprint"] == reply.system_fingerprint
    assert 0 < line["first_token_seconds"] <= line["seconds"]


def test_ids_are_echoed_unless_they_could_forge_a_line(server):
    assert server.fetch("/version", **{"X-Request-Id": "mine-1"})[1]["X-Request-Id"] == "mine-1"
    assert wait_for(lambda: lines_of(server, id="mine-1", route="/version"))
    for bad in ("a b", "é", "a" * 200):
        made = server.fetch("/version", **{"X-Request-Id": bad})[1]["X-Request-Id"]
        assert made.startswith("req_")


def test_errors_are_counted_under_labels_that_no_client_can_choose(server):
    before = counted(server, status="404")
    server.fetch(f"/{SECRET}")
    server.fetch(f"/v1/responses/{SECRET}")
    server.fetch("/v1/completions", {"model": SECRET, "prompt": "a"})
    server.fetch("/v1/completions", {"prompt": "a", "stop": {SECRET: 1}})
    wait_for(lambda: counted(server, route="/v1/completions", status="400"))
    assert counted(server, status="404") == before + 3 and counted(server, route="other") == 1
    assert SECRET not in server.fetch("/metrics")[2]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_an_abort(server, stream):
    before = server.metric("aborted_requests_total")
    list(server.chat(stream=True, max_tokens=2))
    body = {"prompt": SECRET, "max_tokens": LENGTH, "ignore_eos": True, "stream": stream}
    with server.send("/v1/completions", body):
        wait_for(lambda: server.metric("num_requests_running"))
    wait_for(lambda: server.metric("aborted_requests_total") > before)
    assert len(lines_of(server, status=499)) == counted(server, status="499") == before + 1
    server.wait_until_idle()


def check_span(server, collector):
    body = {"messages": user(SECRET), "max_tokens": 3, "ignore_eos": True, "temperature": 0.5}
    _, headers, text = server.fetch(
        "/v1/chat/completions", body, traceparent=f"00-{TRACE}-{PARENT}-01"
    )
    span, found = wait_for(lambda: collector.span_of(headers["X-Request-Id"]))
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    reply = json.loads(text)
    expected = {"operation.name": "chat", "response.id": reply["id"], "request.temperature": 0.5}
    expected |= {"usage.input_tokens": reply["usage"]["prompt_tokens"], "usage.output_tokens": 3}
    assert {name: found[f"gen_ai.{name}"] for name in expected} == expected


def test_a_span_continues_the_callers_trace(server, collector):
    check_span(server, collector)


@pytest.mark.full
def test_spans_go_over_grpc_by_default_and_the_log_can_be_off(tiny):
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, listener)
    endpoint = f"grpc://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    flags = ["--otlp-traces-endpoint", endpoint, "--no-enable-log-requests"]
    try:
        with Server(tiny, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "10"}) as server:
            check_span(server, collector)
            assert "route=" not in server.log
    finally:
        listener.stop(0)
