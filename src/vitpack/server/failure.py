"""Errors in the form that OpenAI's clients read."""

import json
from collections.abc import Mapping

from starlette.responses import Response

from vitpack.errors import VitpackError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Failure(VitpackError):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    def response(self, index: int | None = None) -> Response:
        kind = (
            "server_error"
            if self.status >= 500
            else _TYPES.get(self.status, "invalid_request_error")
        )
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        body = {"error": error if index is None else error | {"index": index}}
        return Response(json.dumps(body), self.status, self.headers, "application/json")
