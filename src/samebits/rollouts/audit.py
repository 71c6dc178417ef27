"""Confirms the segments of rollouts, each under the weights that it names.

A segment runs again from the tokens before it, with its own tokens as drafts. Every token must be
the one that the noise picks, and every logprob must have the same bits.
"""

import contextlib
import itertools
from collections import Counter, abc
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ..config import CHECKING_DRAFTS, EngineConfig, SpeculativeConfig
from ..engine.core import Engine
from ..engine.request import Request, ResumeState
from ..engine.start import start_engine
from ..intake.source import params_from
from ..loading.model import find_checkpoint
from ..outputs import finite
from ..util import checks
from ..util.sequences import count_agreeing
from .lines import ClaimedSegment, Rollout, read_rollouts

WINDOW = 256  # segments that run together


class Claim(NamedTuple):
    line: int
    rollout: Rollout
    segment: ClaimedSegment


def audit_rollouts(
    model: str,
    config: EngineConfig,
    path: Path,
    checkpoints: abc.Sequence[Path],
    report: Callable[[str], None],
) -> Counter[str]:
    """Count the segments as "true", "false" or "unchecked", and the true ones' "tokens".

    The model is used first, and then each checkpoint in turn updates it.
    """
    counts, unchecked = Counter[str](), Counter[str]()
    for line, rollout in read_rollouts(path):
        if problem := _problem_of(rollout):
            counts["false"] += 1
            report(f"line {line}: {problem}")
        else:
            unchecked.update(segment.fingerprint for segment in rollout.segments)
    if not unchecked and not counts:
        raise ValueError(f"{path} holds no segments")
    if config.kv_layout != "shared" and not config.speculative_config:
        config = replace(config, speculative_config=SpeculativeConfig(**CHECKING_DRAFTS))
    engine = start_engine(find_checkpoint(model, config), config)
    bar = tqdm(desc="Segments", total=unchecked.total(), leave=False, disable=None)
    with contextlib.closing(engine), bar:
        for folder in (None, *checkpoints):
            if folder:
                engine.updates.update_weights(folder)
            info = engine.info
            for adapter in (info.adapter, *(x.digest for x in info.named_adapters.values())):
                if unchecked.pop(fingerprint := info.fingerprint_with(adapter), 0):
                    for claim, finding in _judge_all(engine, adapter, _claims(path, fingerprint)):
                        start, stop = claim.segment.start, claim.segment.stop
                        counts.update(
                            {"false": 1} if finding else {"true": 1, "tokens": stop - start}
                        )
                        if finding:
                            report(f"line {claim.line}, tokens {start} to {stop}: {finding}")
                        bar.update()
    counts["unchecked"] = unchecked.total()
    return counts


def _problem_of(rollout: Rollout) -> str | None:
    length, segments = len(rollout.token_ids), rollout.segments
    is_tiled = [0, *(x.stop for x in segments)] == [*(x.start for x in segments), length]
    if not is_tiled or any(x.start >= x.stop for x in segments):
        return "its segments do not cover its tokens, one after another"
    if any(len(x) != length for x in (rollout.logprobs, rollout.exit_loops) if x is not None):
        return "its logprobs or exit_loops are not one for each token"
    return None


def _claims(path: Path, fingerprint: str) -> Iterator[Claim]:
    for line, rollout in read_rollouts(path):
        for segment in () if _problem_of(rollout) else rollout.segments:
            if segment.fingerprint == fingerprint:
                yield Claim(line, rollout, segment)


def _judge_all(
    engine: Engine, adapter: bytes | None, claims: Iterator[Claim]
) -> Iterator[tuple[Claim, str | None]]:
    while window := list(itertools.islice(claims, WINDOW)):
        built: list[tuple[Claim, Request]] = []
        for claim in window:
            try:
                built.append((claim, _build(engine, adapter, claim, str(len(built)))))
            except ValueError as error:
                yield claim, f"it cannot have been generated: {error}"
        engine.submit([request for _, request in built])
        engine.drain()
        engine.requests.collect()
        yield from ((claim, _judge(claim, request)) for claim, request in built)


def _build(engine: Engine, adapter: bytes | None, claim: Claim, name: str) -> Request:
    (_, rollout, segment), info = claim, engine.info
    intake = engine.intake.with_adapter(adapter) if adapter else engine.intake
    own = {"n": 1, "noise_key": rollout.noise_key, "logprobs": 0, "prompt_logprobs": None}
    checked = intake.check(rollout.prompt_token_ids, params_from(rollout.sampling_params | own))
    tokens, params = checks.token_ids("token_ids", rollout.token_ids, info.vocab), checked.params
    longest = max(min(segment.stop, params.max_tokens or segment.stop), params.min_tokens)
    checked = replace(
        checked,
        params=replace(params, max_tokens=longest),
        predictions=(intake.predicted_tokens(tokens),),
    )
    depths = rollout.exit_loops or [params.max_loops or info.num_loops] * len(tokens)
    depths = [checks.integer("each of exit_loops", x, 1, info.num_loops) for x in depths]
    history = list(zip(tokens, depths, strict=True))[: segment.start]
    if len(history) >= longest or len(checked.tokens) + len(tokens) > info.capacity:
        raise ValueError("it is longer than max_tokens or the context")
    request = engine.build(
        name, checked, ResumeState(history=(history,), first_choice=rollout.index)
    )
    assert isinstance(request, Request)
    return request


def _judge(claim: Claim, request: Request) -> str | None:
    made, (_, rollout, segment) = request.choices[0].generated(), claim
    compared: dict[str, tuple[abc.Sequence[float] | None, abc.Sequence[float]]] = {
        "id": (rollout.token_ids, made.token_ids),
        "logprob": (rollout.logprobs, list(map(finite, made.token_logprobs))),
        "depth": (rollout.exit_loops, made.exit_loops),
    }
    start, stop = segment.start, segment.stop
    for noun, (claimed, found) in compared.items():
        if not claimed:
            continue
        if (at := start + count_agreeing(claimed[start:stop], found[start:stop])) < stop:
            given = found[at] if at < len(found) else "no more"
            return f"token {at} has the {noun} {claimed[at]}, and the model gives {given}"
    return None
