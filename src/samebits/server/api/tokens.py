"""/inference/v1/generate: token ids in, and token ids out."""

from typing import Any

from pydantic import model_validator

from ...intake.prompts import Prompt
from ...outputs import Logprobs, finite
from ...params import SamplingParams
from ...worker.messages import Delta
from .bodies import Integers, LogprobCount, Strings, Tolerant
from .chat import ChatRequest
from .common import ResponseBuilder
from .encoding import Json
from .generation import Generation
from .served import Served


class Features(Tolerant):
    """The images of a prompt, as `render` gives them. Clients pass them on unread."""

    images: Strings


class TokensRequest(Generation):
    """The body of /inference/v1/generate.

    The fields of `sampling_params` are read as top-level fields.
    """

    token_ids: Integers
    sampling_params: dict[str, Any] | None = None
    logprobs: LogprobCount | None = None
    request_id: str | None = None
    output_kind: int | None = None
    features: Features | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, body: Any) -> Any:
        if isinstance(body, dict) and isinstance(body.get("sampling_params"), dict):
            return body | body["sampling_params"]
        return body


class Tokens(ResponseBuilder):
    body_type = TokensRequest
    id_prefix, kinds = "generate-", ("generation", "generation.chunk")

    def __init__(self, served: Served, body: TokensRequest) -> None:
        super().__init__(served, body)
        default = self.intake.info.defaults.get("max_tokens", SamplingParams.max_tokens)
        max_tokens = body.max_tokens if "max_tokens" in body.model_fields_set else default
        checked = self.sampling(max_tokens, logprobs=body.logprobs)
        images = body.features.images if body.features else []
        prompt = Prompt(tokens=body.token_ids, images=images, cache_salt=body.cache_salt)
        self.add(self.intake.check(prompt, checked, body.priority or 0))

    def heading(self, kind: str) -> Json:
        return super().heading(kind) | {"request_id": self.body.request_id or self.id}

    def describe(self, delta: Delta, streaming: bool) -> Json:
        logprobs = None
        if delta.logprobs is not None:
            pairs = zip(delta.token_ids, delta.logprobs, strict=True)
            logprobs = {"content": [self._position(*pair) for pair in pairs]}
        fields = {"token_ids": delta.token_ids, "sampling_mask": delta.sampling_mask}
        return fields | {"logprobs": logprobs}

    def _position(self, token: int, entries: Logprobs) -> Json:
        def shown(token: int) -> Json:
            logprob = finite(entries[token].logprob)
            return {"token_id": token, "token": f"token_id:{token}", "logprob": logprob}

        return shown(token) | {"top_logprobs": list(map(shown, self.alternatives(entries)))}


def render(served: Served, body: ChatRequest) -> Json:
    """A chat's prompt, in the form that this API takes."""
    intake, turn = served.intake_for(body.model), served.with_template(body.turn(), body)
    prompt, chat = intake.prompts.render(turn)
    read = intake.prompts.read(prompt, 0, turn.add_special_tokens, must_fit=False)
    places = dict.fromkeys(tile.image for tile in read.tiles)
    features = {
        "images": list(chat.images.values()),
        "mm_placeholders": {"image": [{"offset": x.start, "length": len(x)} for x in places]},
    }
    return {"token_ids": read.tokens, "features": features if chat.images else None}
