"""A choice's text and the reason it ends, which follow from its request and its tokens alone."""

from collections import abc
from dataclasses import replace
from typing import Any, NamedTuple

from ..intake.checked import CheckedRequest, ModelInfo
from ..intake.intake import CheckedChat, Intake
from ..outputs import CompletionOutput, Logprobs, RequestOutput, Segment
from ..text.stream import MayCut, TextStream
from ..text.tokenizer import Tokenizer


class Generated(NamedTuple):
    """The tokens, logprobs and text that one choice has generated, for a record."""

    token_ids: list[int]
    token_logprobs: list[float]
    logprobs: list[Logprobs] | None  # only if the request asked for them
    exit_loops: list[int]
    text: str
    finish_reason: str | None  # None if the choice was dropped
    stop_reason: int | str | None
    segments: abc.Sequence[Segment] = ()


class Transcript:
    def __init__(self, request: CheckedRequest, info: ModelInfo, tokenizer: Tokenizer) -> None:
        self._params, self._stop_ids = request.params, request.stop_ids
        # A finished grammar allows only an end token, which then stops even under ignore_eos.
        self._final_ids = info.eos_ids if request.constraint else frozenset()
        self._stream = TextStream(tokenizer, request.tokens, request.params, request.kept_tokens)
        room = info.max_model_len - len(request.tokens)
        self._count, self._most = 0, min(request.params.max_tokens or room, room)
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    def shows(self, token: int) -> bool:
        return not self._stream.skips(token)

    def add(self, token: int, may_stop: bool, may_cut: MayCut | None = None) -> str:
        """Add a token, and return the text that it releases.

        Without `may_stop`, a stop token is ordinary text.
        """
        self._count += 1
        params, text = self._params, ""
        ends = token in self._final_ids or (may_stop and token in self._stop_ids)
        if not ends or params.include_stop_str_in_output:
            text = self._stream.push(token, self._count > params.min_tokens, may_cut)
        if self._stream.stopped_by:
            self.finish_reason, self.stop_reason = "stop", self._stream.stopped_by
        elif ends:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif self._count >= self._most:
            self.finish_reason = "length"
        return text + self._stream.flush() if self.finish_reason else text

    def abort(self) -> str:
        """End here, and return the text that was still held back."""
        self.finish_reason = "abort"
        return self._stream.flush()


def with_messages(intake: Intake, output: RequestOutput, chat: CheckedChat) -> RequestOutput:
    """The output with a parsed message on each choice."""
    choices = [replace(x, message=message_of(intake, chat, x.index, x)) for x in output.outputs]
    return replace(output, outputs=choices)


def message_of(
    intake: Intake, chat: CheckedChat, index: int, choice: "CompletionOutput | Generated"
) -> dict[str, Any]:
    """A choice as an assistant message.

    The text is decoded again, because the parser needs special tokens that `choice.text` may omit.
    """
    request = replace(chat.request, kept_tokens=chat.tags)
    transcript = Transcript(request, intake.info, intake.tokenizer)
    pieces = [transcript.add(token, False, _never) for token in choice.token_ids[:-1]]
    may_cut = None if isinstance(choice.stop_reason, str) else _never
    pieces += [transcript.add(token, True, may_cut) for token in choice.token_ids[-1:]]
    reply = chat.reply(index)
    reply.feed("".join(pieces), choice.finish_reason or "length")
    return reply.message()


def _never(dropped_bytes: int) -> bool:
    return False
