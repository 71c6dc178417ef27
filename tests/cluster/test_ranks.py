"""One model on several ranks has the bits that it has in one process."""

import itertools
import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import TINY, read_tensors
from support.commands import samebits
from support.driving import answer, drain, greedy, ids, random_tokens, run
from support.goldens import FAMILIES, cases_of, compute, recorded
from support.heads import record_logits
from support.low_bit import write_experts_model
from support.ranks import LAYOUTS, fail_a_write, ranks
from support.schedules.driver import check_example
from support.schedules.scenarios import everything_scenario
from support.schedules.strategies import EVERYTHING
from support.training import write_adapter, write_trained

from samebits import LLM
from samebits.engine.request import ResumeState

pytestmark = pytest.mark.usefixtures("namespace")

PROMPT, HOT = random_tokens(37), greedy(16, temperature=5, seed=0)
# One of each kind meets two layouts, and each other family one, by turns.
KINDS = ("llama", "ouro", "qwen3_moe", "qwen3_5", "deepseek_v3")
OTHERS = """huginn gemma4 olmo2 gpt_oss granite_hybrid mpnet qwen3_vl dory hrm_text inkling2_loop
minimax_m2 qwen4_exp glm5_next deepseek_v4 smollm2"""
GOLDENS = [
    *zip(KINDS * 2, itertools.cycle(("2 by 1", "1 by 3", "3 by 1", "1 by 2"))),
    *zip(OTHERS.split(), itertools.repeat("2 by 2")),
]


@pytest.mark.parametrize(("family", "layout"), GOLDENS)
def test_the_goldens_hold(family, layout):
    assert family in FAMILIES
    name = "bfloat16, plain, auto cache" if "3" not in layout else "float16, int4, float32 cache"
    name = "int8, auto cache" if family == "smollm2" else name
    assert compute(family, cases_of(family)[name], **ranks(layout)) == recorded(family)[name]


def ask_all(llm, adapter=None):
    """Staggered requests that share a prefix. Returns the answers and the steps."""
    engine, steps, outputs = llm.engine, [], {}
    for index in range(6):
        params = greedy(30, temperature=5, seed=index, prompt_logprobs=0 if index == 1 else None)
        prompt = ids(PROMPT[: 12 + 5 * index])
        engine.add_request(str(index), prompt, params, -index, adapter if index % 2 else None)
        for _ in range(3):
            outputs |= {x.request_id: x for x in engine.step() if x.finished}
            steps.append(engine.last_step)
    rest, later = drain(engine)
    return {name: answer(x) for name, x in (outputs | rest).items()}, steps + later


DRAFTS = {
    "llama": {"model": "eagle3 for llama"},
    "ouro": {"method": "self", "draft_loops": 1},
    "qwen3_5 with mtp": {"method": "mtp"},
    "gemma3": {"method": "quantized"},
    "mixtral": {"model": "lfm2"},
}


@pytest.mark.parametrize(("family", "layout"), [*zip(DRAFTS, LAYOUTS, strict=True)])
def test_adapters_drafts_swaps_and_updates_change_nothing(folders, family, layout, tmp_path):
    model, drafts = (
        folders[family],
        DRAFTS[family] | {"adaptive": False, "num_speculative_tokens": 3},
    )
    drafts |= {"model": str(folders[drafts["model"]])} if "model" in drafts else {}
    adapter, trained = (
        write_adapter(tmp_path / "lora", model),
        write_trained(tmp_path / "new", model),
    )
    options = {"block_size": 4, "max_num_seqs": 3, "max_num_batched_tokens": 16}
    options |= {"scheduling_policy": "priority", "preemption_mode": "swap"}
    with (
        LLM(model, speculative_config=drafts, **options, **ranks(layout)) as llm,
        LLM(model) as one,
    ):
        seen = []
        for _ in range(2):
            (ours, steps), (theirs, _) = ask_all(llm, adapter), ask_all(one, adapter)
            assert ours == theirs and ours not in seen and llm.fingerprint == one.fingerprint
            assert any(x.accepted for x in steps) and any(x.swapped_sequences for x in steps)
            seen.append(ours)
            llm.sleep(2)
            llm.wake_up()
            for each in (llm, one):
                each.update_weights(trained)


def test_a_head_drafts_as_it_does_in_one_process(folders, monkeypatch):
    logits, seen = record_logits(monkeypatch), []
    drafts = {"model": str(folders["eagle3 for llama"]), "adaptive": False}
    for options in ({}, ranks("2 by 2")):
        with LLM(folders["llama"], speculative_config=drafts, **options) as llm:
            run(llm, PROMPT, HOT)
        seen.append({place: row.tobytes() for place, row in logits.items()})
        logits.clear()
    assert seen[0] and seen[0] == seen[1]


def test_a_gguf_file_of_several_types_is_divided(tmp_path):
    kinds = {"attn_v": "Q5_K", "ffn_up_exps": "IQ3_XXS"}
    model = write_experts_model(tmp_path / "mixed.gguf", "Q2_K", **kinds)
    prompt = [x % 48 for x in PROMPT]
    with LLM(model, **ranks("2 by 1")) as llm, LLM(model) as one:
        assert any(x.spec.mixed for x, _ in llm.engine.parts.weights.ledger.matrices)
        assert answer(run(llm, prompt, HOT)) == answer(run(one, prompt, HOT))


def test_a_pipeline_has_a_step_in_flight_for_each_home_and_holds_only_shares(folders):
    with LLM(
        folders["wide llama"], **ranks("2 by 2"), speculative_config={"method": "none"}
    ) as llm:
        engine, flying = llm.engine, []
        land = engine.parts.executor._land

        def counting(landed, *others):
            flying.append((len(landed), sum(bool(x.span) for x in engine.parts.scheduler.running)))
            return land(landed, *others)

        engine.parts.executor._land = counting
        llm.generate([ids(random_tokens(5, x)) for x in range(8)], greedy(20), use_tqdm=False)
        sizes, whole = (
            engine.parts.weights.backend.weight_bytes(),
            engine.parts.weights.loader.bytes,
        )
    assert flying.count((4, 8)) > 30
    assert max(sizes) < 0.33 * whole and sum(sizes) >= whole


@pytest.mark.parametrize("family", ["qwen3_5", "ouro"])
def test_a_snapshot_and_the_disk_tier_suit_any_number_of_ranks(folders, family, tmp_path):
    params = greedy(12, **{"exit_threshold": 0.6} if family == "ouro" else {})
    expected, resume, hits = run(LLM(folders[family]), PROMPT, params), None, []
    for options in (ranks("2 by 2"), {}, ranks("1 by 3")):
        with LLM(folders[family], kv_cache_dir=tmp_path, block_size=4, **options) as llm:
            engine = llm.engine
            assert answer(run(llm, PROMPT, params)) == answer(expected)
            hits.append(engine.stats().disk_hits)
            engine.reset_prefix_cache()
            with engine.parts.offload.without_disk():
                checked = engine.intake.check(ids(PROMPT), params)
                if resume:
                    engine.submit([engine.build("rest", checked, resume)])
                    outputs, steps = drain(engine)
                    assert outputs["rest"].outputs[0].token_ids == expected.outputs[0].token_ids
                    assert sum(x.grants.get("rest", 0) for x in steps) < len(PROMPT)
                engine.submit(
                    [first := engine.build("first", checked, ResumeState(prefill_only=True))]
                )
                [choice] = drain(engine)[0]["first"].outputs
        history = ([(choice.token_ids[0], choice.exit_loops[0])],)
        resume = ResumeState(history=history, snapshot=first.snapshot)
    assert hits == [0, 36, 36]


def test_an_update_that_fails_on_one_rank_reaches_none(tiny, tmp_path):
    trained = read_tensors(folder := write_trained(tmp_path / "new", tiny))
    with LLM(tiny, **ranks("1 by 2")) as llm:
        before, group = run(llm, PROMPT, HOT), llm.engine.parts.weights.backend.group
        group.gather([1], "call", fail_a_write)
        with pytest.raises(MemoryError):
            llm.update_weights(trained)
        after = run(llm, PROMPT, HOT)
        assert (answer(after), after.fingerprint) == (answer(before), before.fingerprint)
        llm.update_weights(trained)
        assert answer(run(llm, PROMPT, HOT)) == answer(run(LLM(folder), PROMPT, HOT))


def test_a_batch_on_ranks_is_the_same_file(tmp_path):
    model = shutil.copytree(TINY / "ouro", tmp_path / "model")
    body = {"prompt": "Hello", "seed": 1, "logprobs": 1, "max_tokens": 9}
    line = {"custom_id": "a", "url": "/v1/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line) + "\n")
    bodies = []
    for name, flags in {"one": [], "ranks": ["-tp", 2, "--pipeline-parallel-size", 2]}.items():
        result = samebits("run-batch", model, "-i", tmp_path / "in", "-o", tmp_path / name, *flags)
        assert result.returncode == 0 and ("4 ranks hold" in result.stderr) == bool(flags)
        body = json.loads((tmp_path / name).read_text())["response"]["body"]
        bodies.append((body["choices"], body["system_fingerprint"]))
    assert bodies[0] == bodies[1]


@settings(max_examples=5)
@given(data=st.data())
def test_everything_together(data, folders, tmp_path_factory):
    scale = replace(EVERYTHING, homes=("2 by 2", "1 by 3", "3 by 1"))
    check_example(
        data, everything_scenario(), scale, folders, tmp_path_factory.mktemp("x") / "trace"
    )
