"""A choice's text and the reason it ends, which follow from its request and its tokens alone."""

from ..text.stream import TextStream
from ..text.tokenizer import Tokenizer
from .intake import CheckedRequest, ModelInfo


class Transcript:
    def __init__(self, request: CheckedRequest, info: ModelInfo, tokenizer: Tokenizer) -> None:
        self._params = params = request.params
        # A finished grammar allows only an end token, which then stops even under ignore_eos.
        self._stop_ids = request.stop_ids | info.eos_ids if request.constraint else request.stop_ids
        self._stream = TextStream(tokenizer, request.tokens, params, request.kept_tokens)
        room = info.max_model_len - len(request.tokens)
        self._count, self._most = 0, min(params.max_tokens or room, room)
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    def add(self, token: int) -> str:
        """The text that this token releases."""
        self._count += 1
        params, text, ends = self._params, "", token in self._stop_ids
        if not ends or params.include_stop_str_in_output:
            text = self._stream.push(token, may_stop=self._count > params.min_tokens)
        if self._stream.stopped_by:
            self.finish_reason, self.stop_reason = "stop", self._stream.stopped_by
        elif ends:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif self._count >= self._most:
            self.finish_reason = "length"
        return text + self._stream.flush() if self.finish_reason else text
