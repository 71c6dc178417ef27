"""Runs an episode again from one step, with one edit and with each step's own noise."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..chat.history import REASONING
from ..journal.reruns import Rerun
from ..journal.steps import Answer, Json, Placed, Step
from ..journal.transcripts import calls_of, plain, reply_of
from .answerers import Answerer


@dataclass(frozen=True, kw_only=True)
class Edit:
    tool_result: str | None = None
    call: str | None = None  # the id or the function of the call whose result is replaced
    message: str | None = None  # in place of the last user message, or of a prompt
    system: str | None = None

    def replacements(self, placed: Placed) -> dict[int, Json]:
        """The messages that this edit puts in place of a step's own, by index."""
        messages, contents = placed.step.source["messages"], {}
        if self.tool_result is not None:
            contents[self._result_index(placed)] = self.tool_result
        if self.message is not None:
            users = [i for i, message in enumerate(messages) if message["role"] == "user"]
            if not users:
                raise ValueError(f"step {placed.number} has no user message to replace")
            contents[users[-1]] = self.message
        return {index: messages[index] | {"content": text} for index, text in contents.items()}

    def with_system(self, messages: list[Json]) -> list[Json]:
        if self.system is None:
            return messages
        has_one = messages[0]["role"] in ("system", "developer")
        return [{"role": "system", "content": self.system}, *messages[has_one:]]

    def _result_index(self, placed: Placed) -> int:
        messages = placed.step.source["messages"]
        asked = max((i for i, x in enumerate(messages) if x["role"] == "assistant"), default=0)
        functions = {name: call.partition("(")[0] for name, call in calls_of(messages[asked])}
        results = {
            index: (name := str(message.get("tool_call_id")), functions.get(name, "?"))
            for index, message in enumerate(messages)
            if index > asked and message["role"] == "tool"
        }
        if not results:
            raise ValueError(
                f"step {placed.number} was given no new tool result; the result of a step's own "
                "call belongs to the step after it"
            )
        chosen = [index for index, names in results.items() if self.call in (None, *names)]
        if len(chosen) != 1:
            listed = ", ".join(f"{name} ({function})" for name, function in results.values())
            raise ValueError(f"--call must name one of step {placed.number}'s results: {listed}")
        return chosen[0]


class Fork(NamedTuple):
    steps: list[Step]  # from the episode's start
    ending: str  # why it went no further


def fork(path: list[Placed], number: int, edit: Edit, model: Answerer) -> Fork:
    """Answer step `number` under the edit, and later steps while the record has their inputs."""
    at = next(index for index, placed in enumerate(path) if placed.number == number)
    steps = [placed.step for placed in path[:at]]
    if "messages" not in path[at].step.source:
        if edit != Edit(message=edit.message):
            raise ValueError(f"step {number} has a prompt and no chat, so only --message edits it")
        source = path[at].step.source
        if edit.message is not None:
            source = {k: x for k, x in source.items() if k != "token_ids"} | {"text": edit.message}
        return Fork([*steps, _answer(path[at], source, model)], "a prompt has no later messages")

    replaced = edit.replacements(path[at])
    for placed, following in zip(path[at:], [*path[at + 1 :], None], strict=True):
        recorded, messages = placed.step, placed.step.source["messages"]
        edited = edit.with_system([replaced.get(i, x) for i, x in enumerate(messages)])
        steps.append(made := _answer(placed, recorded.source | {"messages": edited}, model))
        if not following:
            break
        if not (echo := _echo_in(following.step, messages)):
            return Fork(steps, f"step {following.number} does not extend step {placed.number}")
        echoed = [
            plain(reply_of(answer), False) == plain(echo, False) for answer in recorded.answers
        ]
        choice = echoed.index(True) if True in echoed else 0
        old, new = recorded.answers[choice], made.answers[choice]
        if _calls(old) != _calls(new):
            return Fork(
                steps, "the model's calls have changed, so the record has no results for them"
            )
        if old.token_ids != new.token_ids:
            replaced[len(messages)] = _reworded(echo, reply_of(new))
    return Fork(steps, "the episode ends there")


def _answer(placed: Placed, source: Json, model: Answerer) -> Step:
    recorded = placed.step
    if recorded.is_redacted:
        raise ValueError(f"step {placed.number} spelt an API key, so the record lacks its prompt")
    [made] = model.answer(recorded.setup, [Rerun.of(recorded, source)])
    if isinstance(made, ValueError):
        raise ValueError(f"step {placed.number}: {made}")
    return replace(made, route=recorded.route, started=made.started or time.time())


def _echo_in(later: Step, messages: list[Json]) -> Json | None:
    """The answer to these messages as a later step's client sent it back, if it did."""
    *earlier, echo = later.source.get("messages", [{}])[: len(messages) + 1]
    extends = list(map(plain, earlier)) == list(map(plain, messages))
    return echo if extends and echo["role"] == "assistant" else None


def _calls(answer: Answer) -> list[str]:
    return [call for _, call in calls_of(reply_of(answer))]


def _reworded(echo: Json, reply: Json) -> Json:
    """A new reply as the client would send it back.

    It keeps the recorded calls' ids, which their results name, and has reasoning only if the client
    sends that.
    """
    thoughts = {name: reply.get("reasoning") for name in REASONING if echo.get(name)}
    return echo | thoughts | {"content": reply["content"]}
