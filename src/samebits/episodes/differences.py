"""Where two steps, or two branches of steps, part."""

import itertools

from ..journal.steps import UNFINISHED, Answer, Json, Placed, Step
from ..journal.transcripts import messages_of, plain
from ..util.sequences import count_agreeing

CONTEXT_TOKENS = 8
TEXT_PARTS = {"tokenizer", "tokenizer_config", "chat_template"}
ROLE_NAMES = {"tool": "the tool result", "prompt": "the prompt"}


def compare_branches(a: list[Placed], b: list[Placed]) -> Json:
    """The first step whose input differs, the first whose answer does, and which came first."""
    found: Json = {"a": a[0].episode, "b": b[0].episode, "steps": [len(a), len(b)]}
    found |= dict.fromkeys(("parted_first", "input", "answer", "logprobs"))
    for one, other in zip(a, b, strict=False):
        place, steps = {"steps": [one.number, other.number]}, (one.step, other.step)
        given = input_difference(*steps)
        if given and not found["input"]:
            found["input"] = place | given
            found["parted_first"] = found["parted_first"] or "input"
        causes = {"causes": ["input"] * bool(given) + other_causes(*steps)}
        if not found["answer"] and (token := token_difference(*steps)):
            found["answer"] = place | token | causes
            found["parted_first"] = found["parted_first"] or "model"
        if not found["parted_first"] and not found["logprobs"] and (bits := bit_difference(*steps)):
            found["logprobs"] = place | bits | causes
    return found


def input_difference(a: Step, b: Step) -> Json | None:
    ours, theirs = (list(messages_of(step)) for step in (a, b))
    for index, pair in enumerate(itertools.zip_longest(ours, theirs)):
        texts = [message and plain(message, with_ids=False) for message in pair]
        if texts[0] != texts[1]:
            role = (pair[0] or pair[1])["role"]
            shown = [text and text.partition("\n")[2].strip() for text in texts]
            what = ROLE_NAMES.get(role, f"the {role} message")
            return {"what": what, "message": index, "a": shown[0], "b": shown[1]}
    if (a.source.get("tools") or None) != (b.source.get("tools") or None):
        return {"what": "the list of tools"}
    if a.source.get("images") != b.source.get("images"):
        return {"what": "an image"}
    return prompt_difference(a, b)


def prompt_difference(a: Step, b: Step) -> Json | None:
    """Where the prompts' tokens differ, if one tokenizer and template made both."""
    ours, theirs = a.prompt_token_ids, b.prompt_token_ids
    if ours == theirs or not (ours and theirs) or TEXT_PARTS & set(a.setup.differences(b.setup)):
        return None
    return {"what": f"the prompt's token {count_agreeing(ours, theirs)}"}


def other_causes(a: Step, b: Step) -> list[str]:
    """What could make the answers differ, besides the input."""
    names = (a.params | b.params).keys() - {"seed", "noise_key", "noise_offset"}
    causes = sorted(name for name in names if a.params.get(name) != b.params.get(name))
    if a.source.get("reply") != b.source.get("reply"):
        causes.append("tool_choice")
    is_sampled = any(step.params.get("temperature", 1) for step in (a, b))
    if is_sampled and (a.noise_key, a.noise_offset) != (b.noise_key, b.noise_offset):
        causes.append("noise")
    return causes + a.setup.differences(b.setup)


def token_difference(a: Step, b: Step) -> Json | None:
    """The first token at which the answers differ. An answer that was cut short is a prefix."""
    has_ids = a.setup.parts["tokenizer"] == b.setup.parts["tokenizer"]
    has_ids = has_ids and not (a.is_redacted or b.is_redacted)
    for choice, pair in enumerate(zip(a.answers, b.answers, strict=False)):
        one, other = pair
        ours, theirs = (x.token_ids if has_ids else x.tokens for x in pair)
        at = count_agreeing(ours, theirs)
        if any(x.finish_reason in UNFINISHED and len(x.tokens) == at for x in pair):
            continue
        if one.text != other.text or (has_ids and ours != theirs):
            return _at_token(choice, at, one, other)
    return None


def bit_difference(a: Step, b: Step) -> Json | None:
    """The first number that differs in two answers that have the same text."""
    for choice, pair in enumerate(zip(a.answers, b.answers, strict=False)):
        for name in ("logprobs", "top_logprobs", "exit_loops"):
            ours, theirs = (getattr(answer, name) or [] for answer in pair)
            if (at := count_agreeing(ours, theirs)) < min(len(ours), len(theirs)):
                return {"field": name} | _at_token(choice, at, *pair)
    ours, theirs = a.prompt_logprobs or [], b.prompt_logprobs or []
    if (at := count_agreeing(ours, theirs)) < min(len(ours), len(theirs)):
        return {"field": "prompt_logprobs", "token": at}
    return None


def _at_token(choice: int, at: int, a: Answer, b: Answer) -> Json:
    def token(answer: Answer) -> Json | None:
        if at >= len(answer.tokens):
            return None
        return {
            "id": answer.token_ids[at],
            "text": answer.tokens[at],
            "logprob": answer.logprobs[at],
        }

    before = "".join(a.tokens[max(at - CONTEXT_TOKENS, 0) : at])
    return {"choice": choice, "token": at, "after": before, "a": token(a), "b": token(b)}
