"""A stored result as a claim about a request, and the first place where the model disagrees with
it.
"""

from dataclasses import replace
from typing import Any

from ..intake.checked import CheckedRequest, ModelInfo
from ..intake.seeds import noise_key_for
from ..server.api.common import Api, Generating
from ..text.tokenizer import Tokenizer
from ..util.sequences import count_agreeing
from .comparing import first_difference
from .lines import Entry, Result
from .stored import StoredResult, choices_in

# The fields that hold a model's output, and their parents, in the order that the model writes them.
WRITTEN = [
    "message",
    "output",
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
    """A stored answer. `entry` asks for it again, with its noise, and with its tokens as drafts."""

    def __init__(self, entry: Entry, stored: StoredResult, info: ModelInfo) -> None:
        self.stored, self._choices = stored, stored.choices()
        self._texts = list(map(_written, self._choices))
        self._ids = [_integers(x.get("token_ids")) for x in self._choices]
        self.tokens = _count_tokens(stored.body)
        # A request that names no model gets whatever name the model then had.
        self._model_name = entry.body.get("model") or stored.body.get("model")
        self.entry = replace(under_any_name(entry, info), time=stored.time, adjust=self._adjust)

    def judge(self, result: Result) -> str | None:
        """How a fresh result contradicts the claim, or None.

        The fingerprint is not compared here.
        """
        if result.failed:
            return f"it has an answer, but is refused here: {result.body['error']['message']}"
        if isinstance(result.api, Generating):
            choices = choices_in(result.body)
            if len(choices) != len(self._choices):
                return (
                    f"it has {len(self._choices)} choices, where the request gives {len(choices)}"
                )
            for index, claimed in enumerate(choices):
                if finding := self._wrong_token(result.api, index, claimed):
                    return f"choice {index}, {finding}"
        if (path := first_difference(self.stored, result.body)) is None:
            return None
        return f"it differs from the model's in {ascii('.'.join(map(str, path)))[1:-1]}"

    def _adjust(self, api: Api) -> None:
        api.model_name = str(self._model_name)
        if isinstance(api, Generating):
            count = len(api.requests)
            if len(self._choices) == count * api.requests[0].choices:
                api.requests = [self._with_drafts(api, prompt) for prompt in range(count)]

    def _with_noise(self, request: CheckedRequest, claimed_seed: Any) -> CheckedRequest:
        """The request with the claimed seed, if it had none of its own.

        The noise key always follows from the seed.
        """
        seed = claimed_seed if request.params.seed is None else request.params.seed
        if type(seed) is not int:
            return request
        if self.stored.has_seeds_as_keys:
            return replace(request, seed=seed, noise_key=seed)
        if request.params.noise_key is not None:
            return request
        return replace(request, seed=seed, noise_key=noise_key_for(seed, request))

    def _with_drafts(self, api: Generating, prompt: int) -> CheckedRequest:
        request = api.requests[prompt]
        choices = range(prompt * request.choices, (prompt + 1) * request.choices)
        echoed = len(_echoed(api, request))
        claimed = (self._ids[i] or self._texts[i][echoed:] for i in choices)
        request = replace(request, predictions=tuple(map(api.intake.predicted_tokens, claimed)))
        request = self._with_noise(request, self._choices[choices[0]].get("seed"))
        if self.tokens is None or request.scores_only:
            return request
        # Another model could go on for long, and one token too many is proof enough.
        longest = request.params.max_tokens or api.intake.info.max_model_len
        longest = min(longest, max(self.tokens + 1, request.params.min_tokens))
        return replace(request, params=replace(request.params, max_tokens=longest))

    def _wrong_token(
        self, api: Generating, index: int, claimed_choice: dict[str, Any]
    ) -> str | None:
        prompt, choice = divmod(index, api.requests[0].choices)
        tokenizer, tokens = api.intake.tokenizer, api.tokens[prompt, choice]
        if (ids := self._ids[index]) and ids != tokens:
            at = count_agreeing(ids, tokens)
            return (
                f"token {at}: the result has {_shown(tokenizer, ids[at:])}, "
                f"and the model gives {_shown(tokenizer, tokens[at:])}"
            )
        claimed, text = self._texts[index], _written(claimed_choice)
        if claimed == text:
            return None
        agreed = text[: count_agreeing(claimed, text)]
        echoed = len(_echoed(api, api.requests[prompt]))
        at = _token_after(tokenizer, tokens, text[echoed : len(agreed)])
        has, gives = claimed[len(agreed) :][:CONTEXT], _shown(tokenizer, tokens[at:])
        return (
            f"token {at}: after {agreed[-CONTEXT:]!r} the result has {has!r}, "
            f"and the model gives {gives}"
        )


def under_any_name(entry: Entry, info: ModelInfo) -> Entry:
    """The entry for this model, which may have gone by another name. An adapter's name stays."""
    is_adapter = entry.body.get("model") in list(info.named_adapters)
    is_name = isinstance(entry.body.get("model"), str)
    return (
        replace(entry, body=entry.body | {"model": None}) if is_name and not is_adapter else entry
    )


def adapter_of(entry: Entry, info: ModelInfo) -> bytes | None:
    """The digest of the adapter that an entry runs with."""
    named = info.named_adapters.get(str(entry.body.get("model")))
    return named.digest if named else info.adapter


def _integers(values: Any) -> list[int]:
    return [x for x in values if type(x) is int] if isinstance(values, list) else []


def _written(part: Any) -> str:
    if isinstance(part, list):
        return "".join(map(_written, part))
    if isinstance(part, dict):
        return "".join(_written(part.get(name)) for name in WRITTEN)
    return part if isinstance(part, str) else ""


def _count_tokens(body: dict[str, Any]) -> int | None:
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    count = usage.get("completion_tokens", usage.get("output_tokens"))
    return max(count, 0) if type(count) is int else None


def _echoed(api: Generating, request: CheckedRequest) -> str:
    if not getattr(api.body, "echo", False):
        return ""
    return request.text or api.intake.tokenizer.decode(request.tokens)


def _token_after(tokenizer: Tokenizer, tokens: list[int], text: str) -> int:
    """The index of the first token that `text` does not cover.

    Tags may stand between the text's pieces.
    """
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
