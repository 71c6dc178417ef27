"""Runs one workload alone, and then under each kind of schedule."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...llm import LLM
from ...outputs import RequestOutput
from ...params import SamplingParams
from .findings import QUESTIONS, SAMPLING, Answer, Finding, compare, story

Workload = dict[str, tuple[list[int], SamplingParams]]

LONGEST = 256
PLAIN = {"max_num_batched_tokens": 8 * LONGEST, "enable_prefix_caching": False, "block_size": 16}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "adaptive": False}


def verify_model(model: str, options: dict[str, Any], speculation: Any) -> Iterator[Finding]:
    """`options` are those that define the answers."""
    with LLM(model, **options, **PLAIN, max_num_seqs=1) as llm:
        longest = min(llm.engine.info.max_model_len, LONGEST)
        work = _workload(llm, longest)
        alone, _ = _serve(llm, work)
    small = {"max_model_len": longest, "block_size": 4, "num_blocks": -(-longest // 4)}
    urgent = {"scheduling_policy": "priority", "preemption_mode": "swap"}
    chunks, hits = {"max_num_batched_tokens": 7}, {"enable_prefix_caching": True}
    drafts = {"speculative_config": speculation or NGRAM}
    if options.get("kv_layout") == "shared":
        drafts = {}
    schedules: dict[str, tuple[dict[str, Any], list[str]]] = {
        "chunked": (chunks | {"max_num_seqs": 1}, ["partial prefills"]),
        "batched": ({}, ["shared steps"]),
        "cached": (hits, ["cached tokens"]),
        "preempted": (small, ["preemptions"]),
        "swapped": (small | urgent, ["swaps"]),
        "speculated": (drafts, ["drafts", "drafts kept"]),
        "all at once": (
            small | urgent | chunks | hits | drafts | {"threads": 1},
            ["cached tokens", "swaps", "drafts"] if drafts else ["cached tokens", "swaps"],
        ),
    }
    for check, (own, shown) in schedules.items():
        if own is drafts and not drafts:
            continue
        with LLM(model, **options | PLAIN | own) as llm:
            answers, seen = _serve(llm, work)
        evidence = {what: seen[what] for what in shown}
        # Whether a draft is kept is up to the model.
        yield compare(check, alone, answers, evidence, [x for x in shown if x != "drafts kept"])


def _workload(llm: LLM, longest: int) -> Workload:
    if longest < 32:
        raise ValueError("verify needs a max_model_len of at least 32")
    encode, work = llm.engine.intake.tokenizer.encode, {}
    # The first three requests then outgrow a pool of `longest` tokens, whatever the tokenizer.
    shared = encode(story(40, 0))[: longest * 5 // 8]
    gate: Any = {"exit_threshold": 0.7} if llm.engine.info.has_exit_gate else {}
    for i, question in enumerate(QUESTIONS):
        own = encode(question)[: longest // 8]
        for j, (length, prompt) in enumerate({"short": own, "long": shared + own}.items()):
            kind = list(SAMPLING)[(i + j) % 2]
            fields = SAMPLING[kind] | (gate if i < 2 else {})
            params = SamplingParams(max_tokens=longest // 8, ignore_eos=True, logprobs=2, **fields)
            work[f"{length} {kind} {i}"] = prompt, params
    return work


def _serve(llm: LLM, work: Workload) -> tuple[dict[str, Answer], Counter[str]]:
    """One request arrives in each step, and each is more urgent than the last."""
    engine, coming, seen = llm.engine, list(work), Counter[str]()
    ranked = engine.config.scheduling_policy == "priority"
    answers: dict[str, Answer] = {}
    while coming or engine.has_unfinished_requests():
        if coming:
            prompt, params = work[name := coming.pop(0)]
            priority = len(coming) if ranked else 0
            engine.add_request(name, {"prompt_token_ids": prompt}, params, priority)
        outputs, step = engine.step(), engine.last_step
        for output in outputs:
            if output.finished:
                answers[output.request_id] = _answer(output)
                seen["cached tokens"] += output.num_cached_tokens
        seen["partial prefills"] += len(step.grants.keys() - {x.request_id for x in outputs})
        if len(step.grants) > 1:
            seen["shared steps"] += 1
        seen["preemptions"] += len(step.preempted)
        seen["drafts kept"] += step.accepted
        seen["drafts"] += step.drafted
        seen["swaps"] += step.swapped_sequences
    return answers, seen


def _answer(output: RequestOutput) -> Answer:
    [choice] = output.outputs
    tokens = [
        (entries[token].decoded_token, {key: x.logprob for key, x in entries.items()})
        for token, entries in zip(choice.token_ids, choice.logprobs or (), strict=True)
    ]
    return Answer(tokens, choice.text, choice.finish_reason)
