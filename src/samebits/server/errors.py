"""Errors in OpenAI's shape, or in Anthropic's on its routes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from ..util.errors import TOO_LONG, Aborted, EngineError, RequestError
from ..worker.client import EngineDied

KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "server_error",
}
MESSAGES = "/v1/messages"
ANTHROPIC_KINDS = KINDS | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,  # by default, the status
    ) -> None:
        super().__init__(message)
        self.status, self.param, self._code = status, param, code

    @property
    def message(self) -> str:
        return str(self).encode(errors="replace").decode()  # it may quote a lone surrogate

    def body(self, path: str = "") -> dict[str, Any]:
        message, code = self.message, self._code or str(self.status)
        if TOO_LONG in message:  # some clients recognise an overflow by its code, some by its words
            message, code = f"prompt is too long: {message}", "context_length_exceeded"
        if path.startswith(MESSAGES):
            kind = ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
            details = {"details": {"error_code": self._code}} if self._code else {}
            return {"type": "error", "error": {"type": kind, "message": message, **details}}
        kind = KINDS.get(self.status, "invalid_request_error")
        detail = ErrorDetail(message=message, type=kind, param=self.param, code=code)
        return ErrorBody(error=detail).model_dump()

    def response(self, path: str) -> JSONResponse:
        headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
        status = 529 if self.status == 503 and path.startswith(MESSAGES) else self.status
        return JSONResponse(self.body(path), status, headers.get(self.status))


def unknown_model(name: str, names: list[str]) -> ApiError:
    message = f"the model {name[:200]!r} does not exist; this server has {', '.join(names)}"
    return ApiError(404, message, "model")


EXPECTED = (ApiError, EngineDied, EngineError, RequestError, RequestValidationError)


@contextlib.contextmanager
def checking_request() -> Iterator[None]:
    """A context that turns a ValueError into the client's fault.

    Anywhere else a ValueError is the server's.
    """
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise _bad_body(problem, problem["loc"]) from None
    except ValueError as error:
        raise RequestError(str(error)) from None


def explain(error: Exception) -> ApiError:
    """The error that a client is told. An error that is not `EXPECTED` reveals no details."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        return _bad_body(problem, problem["loc"][1:])  # FastAPI's paths begin with "body"
    if isinstance(error, RequestError):
        return ApiError(400, str(error))
    if isinstance(error, Aborted):
        return ApiError(503, str(error))
    return ApiError(500, str(error) if isinstance(error, EXPECTED) else "internal error")


def _bad_body(problem: Any, path: tuple[Any, ...]) -> ApiError:
    where = ".".join(map(str, path))[:200]
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON at character {where}")
    if where:
        return ApiError(400, f"{where}: {problem['msg'].removeprefix('Value error, ')}", where)
    if problem["type"] == "value_error":
        return ApiError(400, problem["msg"].removeprefix("Value error, "))
    return ApiError(400, "the body must be a JSON object, sent as application/json")
