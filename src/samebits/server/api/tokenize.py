"""/tokenize and /detokenize."""

from typing import Annotated

from pydantic import Field

from ...util import checks
from .bodies import Body, TokenIds
from .chat import Conversation, Messages
from .common import Json, Served


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Annotated[TokenIds, Field(max_length=2**20)]


def tokenize(served: Served, body: TokenizeRequest) -> Json:
    served.check_name(body.model)
    intake, text = served.intake, body.prompt
    if (text is None) == (body.messages is None):
        raise ValueError("give either prompt or messages")
    add_special_tokens = body.add_special_tokens
    if add_special_tokens is None:  # a template writes its own
        add_special_tokens = body.messages is None
    if text is None:
        messages = [message.model_dump() for message in body.messages or ()]
        text = intake.template.render(messages, body.tools, body.template_variables())
    tokens = intake.encode(text, add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": intake.info.max_model_len}


def detokenize(served: Served, body: DetokenizeRequest) -> Json:
    served.check_name(body.model)
    tokens = checks.token_ids("tokens", body.tokens, served.intake.info.vocab)
    return {"prompt": served.intake.tokenizer.decode(tokens)}
