"""Gives each request an id, and reports the request once it has ended."""

import logging
import re
import uuid
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..options import ServerOptions
from .metrics import HttpMetrics
from .report import RequestReport

log = logging.getLogger(__name__)

ID_HEADERS = ("X-Request-Id", "Request-Id")  # OpenAI's clients read one, Anthropic's the other
USABLE_ID = re.compile(r"[!-~]{1,128}")


class Observer:
    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        metrics: HttpMetrics,
        route_of: Callable[[Scope], str],
    ) -> None:
        self._app, self._metrics, self._route_of = app, metrics, route_of
        self._logs, self._tracer = options.enable_log_requests, None
        self._quiet = set(options.disable_access_log_for_endpoints.replace(",", " ").split())
        if options.otlp_traces_endpoint:
            try:
                from .tracing import Tracer
            except ImportError as error:
                advice = 'traces need OpenTelemetry: pip install ".[otel]"'
                raise ValueError(f"{advice} ({error})") from None
            self._tracer = Tracer(options.otlp_traces_endpoint)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        report, is_sent = RequestReport(id=_request_id(headers), method=scope["method"]), False
        scope["state"] = scope.get("state", {}) | {"report": report}

        async def sending(message: Message) -> None:
            nonlocal is_sent
            if message["type"] == "http.response.start":
                report.status = report.status or message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(ID_HEADERS, report.id))
            else:
                is_sent = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, sending)
        except Exception:
            report.status = 500
            raise
        finally:
            report.route = self._route_of(scope)
            report.end(is_sent)
            self._publish(report, headers)

    def _publish(self, report: RequestReport, headers: Headers) -> None:
        self._metrics.count(report)
        if report.route in self._quiet:
            return
        if self._logs:
            log.info("request", extra={"fields": report.fields()})
        if self._tracer:
            self._tracer.add_span(report, headers)


def _request_id(headers: Headers) -> str:
    given = headers.get(ID_HEADERS[0], "")
    return given if USABLE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
