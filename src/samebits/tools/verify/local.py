"""Runs one workload alone, and then under each kind of schedule."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...llm import LLM
from ...media.tilers import Tiler, read_tiler
from ...outputs import RequestOutput
from ...util.integers import ceil_div
from .findings import Answer, Finding, compare
from .workload import ADAPTED, IMAGE, Workload, make_workload

SHORTEST, LONGEST = 32, 256
PLAIN = {"max_num_batched_tokens": 8 * LONGEST, "enable_prefix_caching": False, "block_size": 16}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "adaptive": False}
OPTIONAL = "drafts kept"  # whether drafts are kept is up to the model


@dataclass(frozen=True)
class Check:
    options: dict[str, Any]
    evidence: list[str]
    restarts: bool = False  # an earlier engine has left the prompts on disk
    updates: bool = False  # the prompts have just been run on other weights


def verify_model(model: str, options: dict[str, Any], speculation: Any) -> Iterator[Finding]:
    """Run each check on a model, and yield its finding.

    `options` are the options that define the answers.
    """
    options, tiler = _settle(model, options)
    longest = options["max_model_len"]
    one_by_one = PLAIN | {"max_num_batched_tokens": longest, "max_num_seqs": 1}
    with tempfile.TemporaryDirectory() as scratch:
        with LLM(model, **options, **one_by_one) as llm:
            work = make_workload(llm, tiler, Path(scratch))
            alone, _ = _serve(llm, work)
            sees = any(name.startswith(IMAGE) for name in work)
            checks = _checks(llm, speculation or NGRAM, sees)
        for name, check in checks.items():
            check_options = options | PLAIN | check.options
            if check.restarts:
                check_options["kv_cache_dir"] = Path(scratch, name)
                with LLM(model, **check_options) as llm:
                    _serve(llm, _prompts_of(work))
            with LLM(model, **check_options) as llm:
                changed = _change_weights_and_back(llm, work, alone) if check.updates else 0
                answers, seen = _serve(llm, work)
            seen["answers of other weights"] = changed
            evidence = {what: seen[what] for what in check.evidence}
            yield compare(name, alone, answers, evidence, [x for x in evidence if x != OPTIONAL])


def _settle(model: str, options: dict[str, Any]) -> tuple[dict[str, Any], Tiler | None]:
    """The options for all engines: one max_model_len, on which some RoPEs depend, and images that
    fit in it.
    """
    with LLM(model, **options, **PLAIN) as llm:
        config, checkpoint = llm.engine.config, llm.engine.parts.weights.loader.checkpoint
        if (longest := min(llm.engine.info.max_model_len, LONGEST)) < SHORTEST:
            raise ValueError(f"verify needs a max_model_len of at least {SHORTEST}")
    options = options | {"max_model_len": longest}
    if not config.max_images or not (tiler := read_tiler(checkpoint, None)):
        return options, None
    settings = tiler.one_tile | (config.mm_processor_kwargs or {})
    return options | {"mm_processor_kwargs": settings}, read_tiler(checkpoint, settings)


def _checks(llm: LLM, speculation: Any, sees: bool) -> dict[str, Check]:
    """The checks that this model supports."""
    small = {"block_size": 4, "num_blocks": ceil_div(llm.engine.info.max_model_len, 4)}
    urgent = {"scheduling_policy": "priority", "preemption_mode": "swap"}
    chunks, hits = {"max_num_batched_tokens": 7}, {"enable_prefix_caching": True}
    swaps = ["swaps", "images preempted"] if sees else ["swaps"]
    checks = {
        "chunked": Check(chunks | {"max_num_seqs": 1}, ["partial prefills"]),
        "batched": Check({}, ["shared steps", "adapted answers"]),
        "cached": Check(hits, ["cached tokens", "cached scores"]),
        "preempted": Check(small, ["preemptions"]),
        "swapped": Check(small | urgent, swaps),
        "restarted": Check(hits, ["tokens from disk"], restarts=True),
    }
    together, evidence = small | urgent | chunks | hits, ["tokens from disk", *swaps]
    if updates := llm.engine.parts.weights.loader.checkpoint.is_trainable:
        checks["updated"] = Check(hits, ["answers of other weights"], updates=True)
    if llm.engine.config.kv_layout != "shared":
        drafts = {"speculative_config": speculation}
        checks["speculated"] = Check(drafts, ["drafts", OPTIONAL])
        together, evidence = together | drafts, [*evidence, "drafts"]
    together |= {"threads": 1}
    return checks | {"all at once": Check(together, evidence, restarts=True, updates=updates)}


def _prompts_of(work: Workload) -> Workload:
    return {name: x._replace(params=replace(x.params, max_tokens=1)) for name, x in work.items()}


def _change_weights_and_back(llm: LLM, work: Workload, alone: dict[str, Answer]) -> int:
    """Change the weights, run the prompts, and restore the weights.

    Returns how many answers began differently meanwhile.
    """
    vectors = {name: x.copy() for name, x in llm.engine.parts.weights.ledger.floats.items()}
    llm.update_weights({name: x * 0.75 for name, x in vectors.items()})
    others, _ = _serve(llm, _prompts_of(work))
    llm.update_weights(vectors)
    return sum(other.tokens[0] != alone[name].tokens[0] for name, other in others.items())


def _serve(llm: LLM, work: Workload) -> tuple[dict[str, Answer], Counter[str]]:
    """Run the workload. One request arrives in each step, and each is more urgent than the last."""
    engine, coming, seen = llm.engine, list(work), Counter[str]()
    ranked = engine.config.scheduling_policy == "priority"
    answers: dict[str, Answer] = {}
    while coming or engine.has_unfinished_requests():
        if coming:
            prompt, params, adapter = work[name := coming.pop(0)]
            engine.add_request(name, prompt, params, len(coming) if ranked else 0, adapter)
        outputs, step = engine.step(), engine.last_step
        for output in outputs:
            if output.finished:
                answers[output.request_id] = _answer(output)
                cached = "cached scores" if output.prompt_logprobs else "cached tokens"
                seen[cached] += output.num_cached_tokens
        seen["partial prefills"] += len(step.grants.keys() - {x.request_id for x in outputs})
        if len(step.grants) > 1:
            seen["shared steps"] += 1
        seen["preemptions"] += len(step.preempted)
        seen["images preempted"] += sum(IMAGE in name for name in step.preempted)
        seen["drafts kept"] += step.accepted
        seen["drafts"] += step.drafted
        seen["swaps"] += step.swapped_sequences
    seen["tokens from disk"] = engine.stats().disk_hits
    seen["adapted answers"] = sum(answers[x] != answers[x.removeprefix(ADAPTED)] for x in answers)
    return answers, seen


def _answer(output: RequestOutput) -> Answer:
    """An output as an `Answer`, with any scored prompt tokens first."""
    [choice] = output.outputs
    scored = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)
    generated = zip(choice.token_ids, choice.logprobs or (), strict=True)
    tokens = [
        (entries[token].decoded_token, {key: x.logprob for key, x in entries.items()})
        for token, entries in (*scored, *generated)
        if entries
    ]
    return Answer(tokens, choice.text, choice.finish_reason)
