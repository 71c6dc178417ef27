"""The promise: under any schedule, each request gets exactly what it gets alone."""

import functools
from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.driving import (
    answer,
    assert_nothing_leaked,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)

from samebits import LLM, SamplingParams, StructuredOutputsParams

LONGEST = 64
STEMS = [random_tokens(40, seed) for seed in range(2)]
LOOPS = {"llama": 1, "qwen3": 1, "nanbeige": 2, "ouro": 4, "huginn": 6}
METHODS = [None, "ngram", "draft_model", "self"]
FORMS = [{"regex": "(ab|[c-e]){3,}!"}, {"choice": ["aaaa", "abab"]}, {"json_object": True}]


def some(*values):
    return st.sampled_from(values)


@st.composite
def models(draw):
    """A family, and the options that change answers."""
    family = draw(some("ouro", *LOOPS))
    options = {"max_model_len": LONGEST, "kv_cache_dtype": draw(some("auto", "float32"))}
    options["quantization"] = draw(some(None, None, "int8", "int4"))
    if LOOPS[family] > 1:
        options["kv_layout"] = draw(some("last_exited", "last_exited", "shared"))
    return family, options


@st.composite
def schedules(draw):
    block_size, budget = draw(some(2, 4, 8, 16, 32)), draw(some(2, 3, 4, 7, 16, 64, 200, None))
    chunking = (budget or LONGEST) < LONGEST or draw(some(True, True, False))
    return {
        "block_size": block_size,
        "num_blocks": LONGEST // block_size + draw(some(0, 1, 3, 100)),
        "max_num_batched_tokens": budget,
        "max_num_seqs": min(draw(some(8, 8, 3, 1)), budget or 8),
        "enable_chunked_prefill": chunking,
        "long_prefill_token_threshold": draw(some(0, 0, 1, 5)) * chunking,
        "enable_prefix_caching": draw(some(True, True, False)),
        "target_step_ms": draw(some(None, 0.01)) if chunking and not budget else None,
        "watermark": draw(some(0, 0, 0.2)),
        "threads": draw(st.integers(1, 3)),
        "scheduling_policy": draw(some("priority", "priority", "fcfs")),
        "preemption_mode": draw(some("recompute", "swap")),
        "swap_space": draw(some(1, 1, 5e-5)),
    }


@st.composite
def speculations(draw, method, family, folders):
    if not method or (method == "self" and LOOPS[family] == 1):
        return None
    own = {
        "ngram": {"prompt_lookup_min": 1},
        "draft_model": {"model": folders[draw(some(family, "mistral"))]},
        "self": {"draft_loops": draw(st.integers(1, max(LOOPS[family] - 1, 1)))},
    }
    lengths = {
        "num_speculative_tokens": draw(some(3, 1, 7)),
        "adaptive": draw(some(False, False, True)),
    }
    return {"method": method} | lengths | own[method]


@st.composite
def requests(draw, family):
    prompt = draw(some(*STEMS))[: draw(some(0, 9, 17, 32, 40))]
    prompt += draw(st.lists(st.integers(0, 271), min_size=0 if prompt else 1, max_size=6))
    optional = {
        "n": some(2, 3),
        "top_k": some(3, 50),
        "top_p": some(0.3, 0.9),
        "min_p": some(0.05),
        "min_tokens": some(1),
        "presence_penalty": some(-1.0, 0.5),
        "frequency_penalty": some(-0.5, 0.3),
        "repetition_penalty": some(0.7, 1.3),
        "logit_bias": some({2: 3.0}, {70: 5.0}),
        "allowed_token_ids": some([2, 69, 70, 71, 200]),
        "stop": some(["b"], ["ab", "!"]),
        "prompt_logprobs": some(0, 2),
    }
    names = draw(st.lists(some(*optional), max_size=3, unique=True))
    params = {name: draw(optional[name]) for name in names}
    if "allowed_token_ids" not in params and (form := draw(some(*[None] * 9, *FORMS))):
        params["structured_outputs"] = StructuredOutputsParams(**form)
    params |= {"temperature": draw(some(0, 0.7, 1.5)), "seed": draw(some(0, 1))}
    params |= {"max_tokens": draw(some(20, 30, 1, 6, None)), "logprobs": draw(some(1, 0, 3))}
    if LOOPS[family] > 1 and draw(st.booleans()):
        params["max_loops"] = draw(st.integers(1, LOOPS[family]))
    if family == "ouro" and draw(some(True, True, False)):
        params["exit_threshold"] = draw(some(0.3, 0.6, 0.9))
        params["min_loops"] = draw(st.integers(1, params.get("max_loops", 2)))
    return {
        "prompt": ids(prompt) | draw(some({}, {}, {"cache_salt": "x"})),
        "params": SamplingParams(**params),
        "priority": draw(st.integers(-1, 2)),
        "arrives": draw(some(0, 0, 1, 3, 8, 20)),
        "aborts_after": draw(some(None, None, None, None, 1, 4, 12)),
    }


def serve(llm, workload, seen):
    """Run the workload to its end, and count in `seen` what the engine had to do."""
    engine, outputs, step = llm.engine, {}, 0
    swap = engine._scheduler.swap
    while step <= 20 or engine.has_unfinished_requests():
        for i, request in enumerate(workload):
            if step == request["arrives"]:
                engine.add_request(
                    str(i), request["prompt"], request["params"], request["priority"]
                )
            elif step - request["arrives"] == request["aborts_after"] and i not in outputs:
                engine.abort_request(str(i))
                seen["aborts"] += 1
        fresh = engine.step()
        outputs |= {int(x.request_id): x for x in fresh if x.finished}
        record, in_flight = engine.last_step, engine._executor.runner.flights
        silent = record.grants.keys() - {x.request_id for x in fresh}
        seen["chunks"] += bool(silent and not in_flight)
        seen["mixed batches"] += len(set(record.grants.values())) > 1
        seen["preemptions"] += len(record.preempted)
        seen["swaps"] += bool(swap and record.preempted and swap.snapshots)
        seen["displacements"] += any(
            workload[int(victim)]["priority"] > request["priority"] and request["arrives"] == step
            for victim in record.preempted
            for request in workload
        )
        seen["spans left in flight"] += bool(in_flight)
        if record.drafted:
            method = engine._loaded.config.speculative_config.method
            seen[f"{method} accepted"] += record.accepted
            seen[f"{method} rejected"] += record.drafted - record.accepted
        step += 1
        assert step < 20_000, "no progress"
    seen["hits"] += sum(x.num_cached_tokens > 0 for x in outputs.values())
    seen["early exits"] += sum(len(set(x.outputs[0].exit_loops)) > 2 for x in outputs.values())
    seen["grammars"] += sum(bool(workload[i]["params"].structured_outputs) for i in outputs)
    return outputs


def test_no_schedule_changes_an_answer(folders, tmp_path):
    seen, trace = Counter(), tmp_path / "trace"

    @functools.cache
    def lone_engine(family, **options):
        plain = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "threads": 1}
        return LLM(folders[family], **options, **plain, max_num_seqs=1)

    @settings(
        max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    @given(models(), schedules(), st.data())
    def check(method, model, schedule, data):
        family, options = model
        workload = data.draw(st.lists(requests(family), min_size=2, max_size=6))
        if options.get("kv_layout") != "shared":
            schedule["speculative_config"] = data.draw(speculations(method, family, folders))
        trace.unlink(missing_ok=True)
        schedule["trace_file"] = data.draw(some(None, trace))
        with LLM(folders[family], **options, **schedule) as llm:
            poison_new_blocks(llm)
            outputs = serve(llm, workload, seen)
            assert_nothing_leaked(llm)
        seen["traces"] += trace.exists() and '"spans"' in trace.read_text()
        lone = lone_engine(family, **options)
        assert llm.fingerprint == lone.fingerprint
        seen[f"budget {schedule['max_num_batched_tokens']}"] += 1
        seen[f"quantization {options['quantization']}"] += 1
        for i, request in enumerate(workload):
            if i in outputs or request["aborts_after"] is None:
                assert answer(outputs[i]) == answer(run(lone, request["prompt"], request["params"]))

    for method in METHODS:  # drawn at random, one of them is often starved
        check(method)
    assert {"budget 2", "budget 3", "budget 4", "hits", "chunks", "preemptions"} <= seen.keys()
    assert {f"{x} accepted" for x in ("ngram", "draft_model", "self")} <= seen.keys()
    assert min(seen.values()) >= 10, dict(seen)
