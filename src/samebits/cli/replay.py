"""`samebits replay` and `samebits fork`: the commands that ask a model for recorded steps again."""

import contextlib
import json
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from cyclopts import Parameter

from ..journal.database import Database
from ..util.files import read_text
from ..util.terminal import counted
from .episodes import AsJson, EpisodeName, Record, Since, moment
from .flags import ENGINE_GROUP, GivenConfig

if TYPE_CHECKING:
    from ..episodes.answerers import Answerer


@dataclass(frozen=True, kw_only=True)
class Overrides(GivenConfig):
    """Engine flags that remember which were given, so that the record can decide the others."""

    record: Annotated[None, Parameter(parse=False)] = None

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["given"] = given
        return self

    def __post_init__(self) -> None:
        """Check nothing yet, since the recorded options are still to come."""


OverrideFlags: TypeAlias = Annotated[Overrides | None, ENGINE_GROUP]
OtherModel: TypeAlias = Annotated[
    str | None,
    Parameter(help="Another model, or the recorded one's new place. With --url, its name."),
]
Url: TypeAlias = Annotated[
    str | None, Parameter(help="Ask this samebits server, and load nothing.")
]
ApiKey: TypeAlias = Annotated[str | None, Parameter(help="For --url. Default: OPENAI_API_KEY.")]


def replay(
    folder: Record,
    episode: Annotated[str | None, Parameter(help="One episode. Default: all.")] = None,
    /,
    *,
    since: Since = None,
    model: OtherModel = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
    engine: OverrideFlags = None,
) -> None:
    """Answer recorded steps again. Exits with 1 unless every token and logprob bit is the same."""
    from tqdm import tqdm

    from ..episodes import display
    from ..episodes.replay import RESULTS, replay
    from ..journal.reading import Reader

    reader = Reader(Database.open(folder))
    name = None if episode is None else reader.resolve(episode)
    if not (groups := reader.by_setup(name, moment("--since", since))):
        raise ValueError(f"{folder} holds no steps to replay")
    counts, findings = Counter(dict.fromkeys(RESULTS, 0)), []
    fingerprints: list[dict[str, Any]] = []  # the distinct ways in which they have differed
    with contextlib.closing(_answerer(model, url, api_key, engine, checks_only=True)) as answerer:
        total = sum(len(rows) for _, rows in groups)
        for verdict in tqdm(
            replay(reader, groups, answerer), "Steps", total, leave=False, disable=None
        ):
            counts.update([verdict["result"]], tokens=verdict.get("tokens", 0))
            lines = []
            if (parts := verdict.get("fingerprint_differences")) and parts not in fingerprints:
                fingerprints.append(parts)
                lines.append(display.fingerprint_line(parts))
            if verdict["result"] != "same":
                findings.append(verdict)
                lines.append(display.verdict_line(verdict))
            if lines and not as_json:
                tqdm.write("\n".join(lines))
    steps = sum(counts[result] for result in RESULTS)
    if as_json:
        details = {"fingerprint_differences": fingerprints, "findings": findings}
        print(json.dumps({"steps": steps, **counts, **details}))
    elif not findings:
        tokens = counted(counts["tokens"], "token")
        print(f"{counted(steps, 'step')}, {tokens}: every bit is the same.")
    else:
        print(
            f"{counted(steps, 'step')}. The same bits: {counts['same']}. "
            f"The same text, with other logprobs: {counts['logprobs']}. "
            f"Changed: {counts['changed']}. Not asked: {counts['refused']}."
        )
    sys.exit(1 if findings else 0)


def fork(
    folder: Record,
    episode: EpisodeName,
    /,
    *,
    step: int,
    tool_result: str | None = None,
    call: str | None = None,
    message: str | None = None,
    system: str | None = None,
    model: OtherModel = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
    engine: OverrideFlags = None,
) -> None:
    """Run an episode again from one step, with an edit and the same noise, as a new episode.

    Parameters
    ----------
    step
        The first step to answer again, as `show` numbers them.
    tool_result
        A text, or @FILE, in place of the tool result that this step was given.
    call
        Which result, if it was given several: the call's id, or its function's name.
    message
        A text, or @FILE, in place of the step's last user message, or of its prompt.
    system
        A text, or @FILE, in place of the system prompt.
    """
    from ..episodes import display
    from ..episodes.fork import Edit, fork
    from ..episodes.histories import history_of
    from ..journal.reading import Reader
    from ..journal.writing import add_fork

    if call is not None and tool_result is None:
        raise ValueError("--call needs --tool-result")
    edit = Edit(
        tool_result=_text(tool_result), call=call, message=_text(message), system=_text(system)
    )
    reader = Reader(Database.open(folder))
    path = reader.path(episode, through=step)
    with contextlib.closing(_answerer(model, url, api_key, engine, checks_only=False)) as answerer:
        steps, ending = fork(path, step, edit, answerer)
    with reader.database.writing() as connection:
        name = add_fork(connection, path, step, steps)

    first = next(index for index, placed in enumerate(path) if placed.number == step)
    if as_json:
        has_instructions = any(
            (x.step.request or {}).get("instructions") for x in path[: len(steps)]
        )
        found = {"id": name, "steps": len(steps), "forked_from": path[0].episode, "forked_at": step}
        found |= {"ending": ending, "answers": [x.as_json()["answers"] for x in steps[first:]]}
        print(json.dumps(found | {"history": history_of(steps[-1], has_instructions)}))
        return
    print(f"{name} is a fork of {path[0].episode} at its step {step}")
    for number, made in enumerate(steps[first:], first + 1):
        print(f"\nStep {number}", *display.step_lines(made), sep="\n")
    print(f"\nIt stops after step {len(steps)}: {ending}.")


def _answerer(
    model: str | None,
    url: str | None,
    api_key: str | None,
    flags: Overrides | None,
    checks_only: bool,
) -> "Answerer":
    from ..episodes.answerers import LocalModel, ServedModel
    from ..tools.endpoint import Endpoint

    options = vars(flags)["given"] if flags else {}
    if not url:
        return LocalModel(model, options, checks_only)
    if options:
        raise ValueError(
            f"--{min(options).replace('_', '-')} cannot go with --url: the server has its own"
        )
    return ServedModel(Endpoint(url, model, api_key))


def _text(given: str | None) -> str | None:
    """A flag's text, or the file that it names after @, without the file's last line break."""
    if given and given.startswith("@"):
        return (
            given[1:]
            if given.startswith("@@")
            else read_text(Path(given[1:]).expanduser()).rstrip("\n")
        )
    return given
