"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel

KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    500: "server_error",
    503: "server_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def body(self) -> dict[str, Any]:
        kind = KINDS.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()  # it may quote a lone surrogate
        detail = ErrorDetail(message=message, type=kind, param=self.param, code=str(self.status))
        return ErrorBody(error=detail).model_dump()

    def response(self) -> JSONResponse:
        headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))
