"""Episodes, verdicts and differences as lines for a terminal."""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from ..journal.steps import Json, Placed, Step
from ..journal.transcripts import calls_of, messages_of, plain, reply_of, text_of
from ..util.sequences import count_agreeing
from ..util.terminal import counted, one_line, quoted

EXCERPT = 200  # characters that are shown of two inputs that differ


def episode_lines(episode: Json, steps: Iterable[Placed], events: list[Json]) -> Iterator[str]:
    yield one_line(f"{episode['id']}: {counted(episode['steps'], 'step')} of {episode['model']}")
    if episode["session"]:
        yield one_line(f"Session {episode['session']}")
    if episode["forked_from"]:
        yield f"A fork of {episode['forked_from']} at its step {episode['forked_at']}"
    shown: dict[int | None, list[int]] = {}  # a hash of each message that a step's branch has shown
    for placed in steps:
        step = placed.step
        while events and events[0]["time"] < step.started + step.seconds:
            yield f"\n{event_line(events.pop(0))}"
        yield f"\n{_heading(placed)}"
        yield from step_lines(step, shown.get(placed.parent, []))
        shown[placed.number] = _hashes([*messages_of(step), reply_of(step.answers[0])])


def step_lines(step: Step, known: list[int] | None = None) -> Iterator[str]:
    """A step's answers, after the messages that are not `known`. None leaves all messages out."""
    messages = messages_of(step)
    if known is not None:
        for message in messages[count_agreeing(known, _hashes(messages)) :]:
            yield from _message_lines(message, message["role"])
    for index, answer in enumerate(step.answers):
        name = f"answer {index}" if len(step.answers) > 1 else "answer"
        heading = f"{name} ({counted(len(answer.tokens), 'token')}, {answer.finish_reason})"
        yield from _message_lines(reply_of(answer), heading)


def event_line(event: Json) -> str:
    details = {name: x for name, x in event.items() if name not in ("time", "event")}
    return one_line(
        f"{_time(event['time'])}  {event['event']}  {json.dumps(details, ensure_ascii=False)}"
    )


def verdict_line(verdict: Json) -> str:
    name = f"{verdict['episode']} step {verdict['step']}"
    if verdict["result"] == "refused":
        return one_line(f"{name} could not be asked: {verdict['error']}")
    findings = [f"{verdict['input']['what']} differs"] if verdict["input"] else []
    if found := verdict["difference"]:
        findings.append(_token_text(found, "recorded", "now"))
    return f"{name}: {'; '.join(findings)}"


def fingerprint_line(parts: Json) -> str:
    named = (f"{name} (recorded {old}, now {new})" for name, (old, new) in parts.items())
    return one_line(f"The fingerprints differ in {', '.join(named)}")


def difference_lines(found: Json) -> Iterator[str]:
    for side, steps in zip("ab", found["steps"], strict=True):
        yield f"{side.upper()} is {found[side]}, of {counted(steps, 'step')}."
    if not found["parted_first"]:
        yield "The steps that both have agree in every input and token."
    else:
        yield f"The {found['parted_first']} parted first."
    kinds = [kind for kind in ("input", "answer", "logprobs") if found[kind]]
    for kind in sorted(kinds, key=lambda kind: found[kind]["steps"]):
        part, (a, b) = found[kind], found[kind]["steps"]
        step = f"Step {a}" if a == b else f"Steps {a} and {b}"
        if kind != "input":
            yield f"{step}: {_token_text(part, 'A', 'B')}"
            yield one_line(
                f"  What differs there: {', '.join(part['causes']) or 'nothing recorded'}"
            )
            continue
        yield one_line(f"{step}: {part['what']} differs")
        if "message" in part:
            start = max(count_agreeing(part["a"] or "", part["b"] or "") - EXCERPT // 4, 0)
            for side in "ab":
                text = part[side] and "..." * (start > 0) + part[side][start : start + EXCERPT]
                yield f"  {side.upper()}: {text!r}"


def _token_text(found: Json, *names: str) -> str:
    if found.get("field") == "prompt_logprobs":
        return f"the logprobs of prompt token {found['token']} differ"
    sides = [
        f"{name} {x['text']!r} ({x['logprob']:.{9 if 'field' in found else 3}g})"
        if x
        else f"{name} ends"
        for name, x in zip(names, (found["a"], found["b"]), strict=True)
    ]
    place = f"choice {found['choice']}, " * (found["choice"] > 0) + f"token {found['token']}"
    what = f"the same text, and other {found['field']} at " if "field" in found else ""
    return f"{what}{place}, after {found['after']!r}: {', '.join(sides)}"


def _heading(placed: Placed) -> str:
    step, name = placed.step, f"Step {placed.number}"
    if (placed.parent or 0) != placed.number - 1:
        name += (
            f", a branch after step {placed.parent}" if placed.parent else ", a branch at the start"
        )
    noise = f"noise key {step.noise_key}" if step.seed is None else f"seed {step.seed}"
    facts = [_time(step.started), f"{step.seconds:.2f} s", step.route or "Python", noise]
    return one_line(f"{name}: {', '.join(facts)}, {step.setup.fingerprint}")


def _message_lines(message: Json, heading: str) -> Iterator[str]:
    yield f"  {one_line(heading)}:"
    if thoughts := message.get("reasoning") or message.get("reasoning_content"):
        yield quoted(str(thoughts), "    thinks ")
    if text := text_of(message):
        yield quoted(text, "    ")
    for _, call in calls_of(message):
        yield quoted(call, "    calls ")


def _hashes(messages: list[Json]) -> list[int]:
    return [hash(plain(message, with_ids=False)) for message in messages]


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
