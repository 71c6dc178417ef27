"""Runs a comparison: one side after the other, and then the scores."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, NamedTuple

from ..config import EngineConfig
from ..intake.checked import ModelInfo
from ..intake.processor import Processor
from ..loading.model import find_checkpoint
from ..util import checks
from ..util.files import cache_folder
from .items import GivenItems, Item, paired_items
from .progress import Progress, key_of
from .results import Comparison, ItemResult, judge
from .scoring import ScoreFunction, Scorer, scorer_for
from .side import Outcome, Settings, Side, load_step

MAX_SAMPLES = 4096


def compare(
    model: str | os.PathLike[str],
    items: GivenItems,
    *,
    against: str | os.PathLike[str] | None = None,
    against_quantization: str | None = None,
    against_input: GivenItems | None = None,
    against_options: Mapping[str, Any] | None = None,
    samples: int | None = None,
    score: str | ScoreFunction | None = None,
    pattern: str | None = None,
    progress_file: str | os.PathLike[str] | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> Comparison:
    """Answer the items with a model (A) and with a changed one (B), under the same noise.

    `items` is a batch file, or its lines as dicts. `options` are `LLM`'s, for both sides.
    """
    changes = dict(against_options or {})
    if against_quantization:
        changes["quantization"] = None if against_quantization == "none" else against_quantization
    if against is None and against_input is None and not changes:
        raise ValueError("give something to compare against: a model, a quantization or an input")
    models = os.fspath(model), os.fspath(model if against is None else against)
    configs = _configs(models, options, changes)
    scorer, paired = scorer_for(score, pattern), paired_items(items, against_input)
    _check_scores(paired, scorer, score, pattern)
    # Raise now whatever would otherwise come after the first side's work.
    Processor(find_checkpoint(models[1], configs[1]), configs[1])
    if samples is not None:
        checks.integer("samples", samples, 1, MAX_SAMPLES)

    path = (
        Path(progress_file).expanduser()
        if progress_file
        else _default_file(models, changes, paired)
    )
    settings = Settings(
        samples, configs[0].seed or 0, datetime.combine(date.today(), time()), use_tqdm
    )
    with contextlib.closing(Progress(path)) as progress:
        a, b = _answer_both(models, configs, paired, settings, progress)
        results = [
            _result(item, (ours, theirs), progress, scorer, a.vocabulary == b.vocabulary)
            for item, ours, theirs in zip(paired, a.outcomes, b.outcomes, strict=True)
        ]
    if not any(result.samples for result in results):
        raise ValueError(
            f"no item was answered on both sides: {next(filter(None, results[0].errors))}"
        )
    if not progress_file:
        path.unlink(missing_ok=True)
    parts = a.info.fingerprint_parts, b.info.fingerprint_parts
    return Comparison(
        names=(models[0], _name_of(models[1], changes, against_input)),
        fingerprints=(a.info.fingerprint, b.info.fingerprint),
        fingerprint_differences=[
            x for x in parts[0] | parts[1] if parts[0].get(x) != parts[1].get(x)
        ],
        results=results,
    )


class _Answered(NamedTuple):
    """What remains of a side once its model is closed."""

    info: ModelInfo
    vocabulary: bytes
    outcomes: list[Outcome]


def _answer_both(
    models: tuple[str, str],
    configs: tuple[EngineConfig, EngineConfig],
    items: list[Item],
    settings: Settings,
    progress: Progress,
) -> tuple[_Answered, _Answered]:
    """Answer the items on side A and then on side B, so that only one model needs to fit."""
    with contextlib.ExitStack() as loaded:
        side = Side(models[0], configs[0], settings, progress)
        loaded.callback(side.engine.close)
        entries = [item.a for item in items]
        a = _Answered(side.engine.info, side.vocabulary, side.answer(entries, "A"))
        side.read(entries, a.outcomes, None, "A")
        if (models[0], configs[0]) != (models[1], configs[1]):
            loaded.close()
            side = Side(models[1], configs[1], settings, progress)
            loaded.callback(side.engine.close)
        entries = [item.b for item in items]
        b = _Answered(side.engine.info, side.vocabulary, side.answer(entries, "B"))
        if b.vocabulary == a.vocabulary:
            side.read(entries, b.outcomes, a.outcomes, "B")
    return a, b


def _configs(
    models: tuple[str, str], options: dict[str, Any], changes: dict[str, Any]
) -> tuple[EngineConfig, EngineConfig]:
    if "record" in options | changes and (options | changes)["record"]:
        raise ValueError("a comparison is not recorded; its JSON holds every answer")
    shared = {x: value for x, value in options.items() if x != "revision" or models[0] == models[1]}
    first = EngineConfig.from_options(options)
    return first, replace(EngineConfig.from_options(shared | changes), seed=first.seed)


def _check_scores(
    items: list[Item], scorer: Scorer, score: str | ScoreFunction | None, pattern: str | None
) -> None:
    has_expected = any("expected" in item.a.extras for item in items)
    if score in ("exact", "choice") and not has_expected:
        raise ValueError(f"the score is {score}, but no line has `expected`")
    if (has_expected or score or pattern) and not importlib.util.find_spec("scipy"):
        raise ValueError('scores need SciPy: pip install ".[compare]"')
    for item in items if score == "choice" else ():
        with _naming_line(item):
            scorer("", item.a.extras)


@contextlib.contextmanager
def _naming_line(item: Item) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {item.a.line}: {error}") from error


def _result(
    item: Item,
    outcomes: tuple[Outcome, Outcome],
    progress: Progress,
    scorer: Scorer,
    is_alike: bool,
) -> ItemResult:
    a, b = outcomes
    if a.error or b.error:
        return ItemResult(custom_id=item.name, errors=(a.error, b.error))
    kl = json.loads(progress[b.reading]) if b.reading else [] if is_alike else None
    steps = load_step(progress, a), load_step(progress, b)
    with _naming_line(item):
        return judge(item.name, steps, (item.a.extras, item.b.extras), scorer, kl)


def _default_file(models: tuple[str, str], changes: dict[str, Any], items: list[Item]) -> Path:
    name = key_of(models, changes, [item.name for item in items]).hex()[:24]
    return cache_folder() / "comparisons" / f"{name}.sqlite"


def _name_of(model: str, changes: dict[str, Any], items: GivenItems | None) -> str:
    notes = [f"{name}={value}" for name, value in changes.items()]
    if items is not None:
        notes.append(f"on {items}" if isinstance(items, str | os.PathLike) else "on other items")
    return ", ".join([model, *notes])
