"""What a result says that a request gave, and where that first parts from what it does give."""

from collections import abc
from dataclasses import replace
from typing import Any

from ..engine.checked import CheckedRequest, ModelInfo
from ..server.api.common import Api, Generating
from ..text.tokenizer import Tokenizer
from .answers import answers_in, difference, to_repeat
from .lines import Entry, Result

# The fields that hold what a model wrote, and those that lead to them, in the order of writing.
WRITTEN = [
    "message",
    "blocks",
    "reasoning",
    "thinking",
    "content",
    "text",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "input",
]
CONTEXT = 30  # characters that are shown on each side of a difference


class Claim:
    def __init__(self, entry: Entry, body: dict[str, Any], info: ModelInfo) -> None:
        self._answers = [dict(answer) for answer in answers_in(body)]
        self._texts = list(map(_written, self._answers))
        self._ids = [list(map(int, x.get("token_ids") or ())) for x in self._answers]
        self._fingerprint = body.get("system_fingerprint")
        self.tokens = _count_tokens(body)
        repeated = to_repeat(entry, self._answers, info)
        self._has_drawn = repeated.body.get("seed") != entry.body.get("seed")
        self.entry = replace(repeated, adjust=self._adjust)
        self._api: Generating | None = None

    def judge(self, result: Result) -> str | None:
        """What is wrong with the claim, if anything is."""
        if result.failed:
            return f"it has an answer, but is refused here: {result.body['error']['message']}"
        finding = self._first_difference(result.body)
        if finding and self._fingerprint != result.body["system_fingerprint"]:
            return f"{finding}. It names another fingerprint: other weights, options or release"
        return finding

    def _adjust(self, api: Api) -> Api:
        if isinstance(api, Generating):
            self._api, api.body.return_token_ids = api, True
            if len(self._answers) == len(api.requests) * api.requests[0].choices:
                api.requests = [self._with_drafts(api, i) for i in range(len(api.requests))]
        return api

    def _with_drafts(self, api: Generating, prompt: int) -> CheckedRequest:
        request = api.requests[prompt]
        choices = range(prompt * request.choices, (prompt + 1) * request.choices)
        echoed = len(_echoed(api, request))
        claimed = (self._ids[i] or self._texts[i][echoed:] for i in choices)
        request = replace(request, predictions=tuple(map(api.intake.predicted_tokens, claimed)))
        if self._has_drawn and isinstance(seed := self._answers[choices[0]].get("seed"), int):
            request = replace(request, seed=seed)
        if self.tokens is None:
            return request
        # Another model could go on for long, and one token too many is proof enough.
        longest = request.params.max_tokens or api.intake.info.max_model_len
        longest = min(longest, max(self.tokens + 1, request.params.min_tokens))
        return replace(request, params=replace(request.params, max_tokens=longest))

    def _first_difference(self, body: dict[str, Any]) -> str | None:
        answers = answers_in(body)
        if len(answers) != len(self._answers):
            return f"it has {len(self._answers)} answers, where the request gives {len(answers)}"
        for index, (claimed, own) in enumerate(zip(self._answers, answers, strict=True)):
            if finding := self._wrong_token(index, own):
                return f"choice {index}, {finding}"
            if (path := difference(claimed, own)) is not None:
                return f"choice {index} differs from the model's in {'.'.join(map(str, path))}"
        if self.tokens is not None and self.tokens != (count := _count_tokens(body)):
            return f"it counts {self.tokens} tokens, where the model makes {count}"
        return None

    def _wrong_token(self, index: int, own: dict[str, Any]) -> str | None:
        if not self._api:
            return None
        tokenizer, tokens = self._api.intake.tokenizer, own["token_ids"]
        if (ids := self._ids[index]) and ids != tokens:
            at = _count_agreeing(ids, tokens)
            return (
                f"token {at}: the result has {_shown(tokenizer, ids[at:])}, "
                f"and the model gives {_shown(tokenizer, tokens[at:])}"
            )
        claimed, text = self._texts[index], _written(own)
        if claimed == text:
            return None
        agreed = text[: _count_agreeing(claimed, text)]
        request = self._api.requests[index // self._api.requests[0].choices]
        at = _token_after(tokenizer, tokens, text[len(_echoed(self._api, request)) : len(agreed)])
        has, gives = claimed[len(agreed) :][:CONTEXT], _shown(tokenizer, tokens[at:])
        return (
            f"token {at}: after {agreed[-CONTEXT:]!r} the result has {has!r}, "
            f"and the model gives {gives}"
        )


def _count_agreeing(a: abc.Sequence[object], b: abc.Sequence[object]) -> int:
    shorter = min(len(a), len(b))
    return next((i for i in range(shorter) if a[i] != b[i]), shorter)


def _written(part: Any) -> str:
    if isinstance(part, list):
        return "".join(map(_written, part))
    if isinstance(part, dict):
        return "".join(_written(part.get(name)) for name in WRITTEN)
    return part if isinstance(part, str) else ""


def _count_tokens(body: dict[str, Any]) -> int | None:
    usage = body.get("usage") or {}
    count = usage.get("completion_tokens", usage.get("output_tokens"))
    return None if count is None else max(int(count), 0)


def _echoed(api: Generating, request: CheckedRequest) -> str:
    if not getattr(api.body, "echo", False):
        return ""
    return request.text or api.intake.tokenizer.decode(request.tokens)


def _token_after(tokenizer: Tokenizer, tokens: list[int], text: str) -> int:
    """The first that the text does not cover. Tags may stand between the text's pieces."""
    data, covered = text.encode(), 0
    for index, token in enumerate(tokens):
        for byte in tokenizer.token_bytes(token):
            if covered == len(data):
                return index
            covered += data[covered] == byte
    return len(tokens)


def _shown(tokenizer: Tokenizer, tokens: list[int]) -> str:
    if not tokens:
        return "no more"
    is_known = 0 <= tokens[0] < tokenizer.size
    return f"{tokenizer.token_text(tokens[0]) if is_known else ''!r} (id {tokens[0]})"
