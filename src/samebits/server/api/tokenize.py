"""/tokenize and /detokenize."""

from ...intake.prompts import Prompt
from ...util import checks
from .bodies import Body, TokenIds
from .chat import Conversation, Messages
from .encoding import Json
from .served import Served


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


def tokenize(served: Served, body: TokenizeRequest) -> Json:
    served.check_name(body.model)
    intake, text = served.intake, body.prompt
    if (text is None) == (body.messages is None):
        raise ValueError("give either prompt or messages")
    add_special_tokens = body.add_special_tokens
    if add_special_tokens is None:  # a template writes its own
        add_special_tokens = body.messages is None
    prompt = Prompt(text=text)
    if body.messages is not None:
        prompt, _ = intake.prompts.render(served.with_template(body.turn_of(body.messages), body))
    tokens = intake.prompts.read(prompt, 0, add_special_tokens, must_fit=False).tokens
    reply = {"tokens": tokens, "count": len(tokens), "max_model_len": intake.info.max_model_len}
    if body.return_token_strs:
        return reply | {"token_strs": list(map(intake.tokenizer.library.id_to_token, tokens))}
    return reply


def detokenize(served: Served, body: DetokenizeRequest) -> Json:
    served.check_name(body.model)
    tokens = checks.token_ids("tokens", body.tokens, served.intake.info.vocab)
    return {"prompt": served.intake.tokenizer.decode(tokens)}
