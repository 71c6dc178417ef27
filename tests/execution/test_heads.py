"""Trained draft heads. A wrong head changes no answer, so these tests look at its logits."""

import logging
import pickle
import shutil

import numpy as np
import pytest
from support.checkpoints import TINY, edit_json, edit_tensors, read_tensors, write_model
from support.driving import answer, drain, greedy, ids, random_tokens, run
from support.families import CONFIGS
from support.gguf_files import WITH_MTP, converted, save_original
from support.heads import (
    MTP_FAMILIES,
    Eagle3Reference,
    MtpReference,
    record_logits,
    reference_logits,
    write_eagle3,
)

from samebits import LLM, StructuredOutputsParams
from samebits.config import EngineConfig
from samebits.engine.request import ResumeState
from samebits.loading.speculation import for_prefill_only
from samebits.loading.survey import survey

THREE = {"num_speculative_tokens": 3, "adaptive": False}
MTP, NONE = {"method": "mtp"} | THREE, {"method": "none"}
# The noise outweighs both models' logits, so a random head's drafts are often kept.
HOT = greedy(24, temperature=2.5, seed=0)
PROMPT = random_tokens(21)


@pytest.fixture
def logits(monkeypatch):
    return record_logits(monkeypatch)


def generate(llm, prompt=PROMPT, params=HOT):
    """The output, and how many drafts were made and kept."""
    llm.engine.add_request("one", ids(prompt), params)
    outputs, steps = drain(llm.engine)
    return outputs["one"], sum(x.drafted for x in steps), sum(x.accepted for x in steps)


def assert_like(reference, model, drafts, logits):
    options = {"kv_cache_dtype": "float32", "block_size": 4, "max_num_batched_tokens": 9}
    with LLM(model, speculative_config=drafts, **options) as llm, LLM(model, **options) as plain:
        output, drafted, kept = generate(llm)
        assert answer(output) == answer(run(plain, PROMPT, HOT))
        assert llm.fingerprint == plain.fingerprint and 0 < kept < drafted
    places = list(logits)
    for known, earlier in places[:3] + places[-4:]:
        expected = reference_logits(reference, known, earlier)
        np.testing.assert_allclose(logits[known, earlier], expected, atol=2e-4)


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_an_mtp_head_has_the_references_logits(folders, family, logits):
    model = folders[f"{family} with mtp"]
    assert_like(MtpReference(model, CONFIGS[family]), model, MTP, logits)


LAYOUTS = {
    "the paper's": {"taps": None, "own": ("d2t",)},
    "speculators'": {"nested": True, "own": ("d2t", "embed_tokens", "q_norm"), "hidden_size": 40},
    "more norms": {"norm_before_fc": True, "fc_norm": True, "norm_output": True, "taps": [1, 6]},
    "two layers": {"nested": True, "num_hidden_layers": 2, "logit_scale": 0.5},
    "no taps": {"eagle_config": {"use_aux_hidden_state": False}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_eagle3_head_has_the_references_logits(tmp_path, layout, logits):
    model = write_model(tmp_path, num_hidden_layers=7)
    head = write_eagle3(tmp_path / "head", model, **LAYOUTS[layout])
    assert_like(Eagle3Reference(head, model), model, {"model": str(head)} | THREE, logits)


def test_a_head_that_pytorch_saved_drafts_alike(tiny, tmp_path, logits):
    import safetensors.torch
    import torch

    head, seen = write_eagle3(tmp_path, tiny, own=("d2t",)), []
    for _ in range(2):
        generate(LLM(tiny, speculative_config={"method": "eagle3", "model": str(head)} | THREE))
        seen.append({place: row.tobytes() for place, row in logits.items()})
        logits.clear()
        if (stored := head / "model.safetensors").exists():
            torch.save(safetensors.torch.load(stored.read_bytes()), head / "pytorch_model.bin")
            stored.unlink()
    assert seen[0] and seen[0] == seen[1]


@pytest.mark.parametrize("name", WITH_MTP)
def test_a_gguf_files_head_is_its_originals(tmp_path, name, logits):
    prompt, seen = [x % 48 for x in PROMPT], []
    for model in (save_original(tmp_path, f"{name}-mtp"), converted(f"{name}-mtp", tmp_path)):
        generate(LLM(model, speculative_config=MTP, kv_cache_dtype="float32"), prompt)
        seen.append(dict(logits))
        logits.clear()
    assert len(seen[0]) > 9 and seen[0].keys() == seen[1].keys()
    np.testing.assert_allclose(*(list(x.values()) for x in seen), atol=1e-3)


def by_hit(open_llm, tmp_path):
    with open_llm() as llm:
        generate(llm, [*PROMPT[:20], 7], greedy(1))
        output, *counts = generate(llm)
    assert output.num_cached_tokens == 20
    return counts


def by_hit_in_the_same_step(open_llm, tmp_path):
    with open_llm() as llm:
        llm.engine.add_request("other", ids([*PROMPT[:20], 7]), greedy(1))
        output, *counts = generate(llm)
    assert output.num_cached_tokens == 20
    return counts


def by_disk(open_llm, tmp_path):
    for prompt, params in (([*PROMPT[:20], 7], greedy(1)), (PROMPT, HOT)):
        with open_llm(kv_cache_dir=tmp_path) as llm:
            counts, hits = generate(llm, prompt, params)[1:], llm.engine.stats().disk_hits
    assert hits == 20
    return counts


def by_preemption(mode, open_llm, tmp_path):
    displacing = {"scheduling_policy": "priority", "max_num_seqs": 1, "preemption_mode": mode}
    with open_llm(
        **displacing, enable_prefix_caching=False, num_blocks=16, max_model_len=60
    ) as llm:
        llm.engine.add_request("one", ids(PROMPT), HOT)
        steps = []
        while llm.engine.has_unfinished_requests():
            llm.engine.step()
            steps.append(llm.engine.last_step)
            if len(steps) in (2, 6):  # it overwrites the blocks
                llm.engine.add_request(f"{len(steps)}", ids(random_tokens(58, 1)), greedy(1), -1)
    assert sum(len(x.preempted) for x in steps) == 2
    assert sum(x.swapped_sequences for x in steps) == 2 * (mode == "swap")


def by_snapshot(open_llm, tmp_path):
    with open_llm() as llm:
        checked = llm.engine.intake.check(ids(PROMPT), HOT)
        request = llm.engine.build("one", checked, ResumeState(prefill_only=True))
        llm.engine.submit([request])
        first = drain(llm.engine)[0]["one"].outputs[0]
    history = ([(first.token_ids[0], 1)],)
    with open_llm() as llm:
        resume = ResumeState(history=history, snapshot=pickle.loads(pickle.dumps(request.snapshot)))
        llm.engine.submit([llm.engine.build("one", checked, resume)])
        steps = drain(llm.engine)[1]
    assert steps[0].grants["one"] <= 4


DETOURS = {
    "hit": by_hit,
    "hit in the same step": by_hit_in_the_same_step,
    "disk": by_disk,
    "swap": lambda *x: by_preemption("swap", *x),
    "recompute": lambda *x: by_preemption("recompute", *x),
    "snapshot": by_snapshot,
}


@pytest.mark.parametrize("detour", DETOURS)
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "qwen4_exp", "deepseek_v4"])
def test_no_detour_changes_a_draft(folders, family, detour, logits, tmp_path):
    """A resumed sequence's first step has no drafts, so only a hit keeps the very same counts."""
    model, drafts = folders["llama"], {"model": str(folders["eagle3 for llama"])} | THREE
    if family != "llama":
        model, drafts = folders[f"{family} with mtp"], MTP

    def open_llm(**options):
        return LLM(model, speculative_config=drafts, block_size=4, **options)

    _, *counts = generate(open_llm())
    expected = {place: row.tobytes() for place, row in logits.items()}
    logits.clear()
    assert list(DETOURS[detour](open_llm, tmp_path) or counts) == counts
    compared = [place for place in logits if place in expected]
    assert len(compared) > 9 and all(logits[x].tobytes() == expected[x] for x in compared)


def test_engines_with_any_head_or_none_share_a_disk_tier(tiny, tmp_path):
    heads = [write_eagle3(tmp_path / str(seed), tiny, seed=seed) for seed in range(2)]
    answers, hits = [], []
    for head in (None, *heads, None, heads[0]):
        drafts = {"model": str(head)} | THREE if head else NONE
        with LLM(
            tiny, speculative_config=drafts, kv_cache_dir=tmp_path / "kv", block_size=4
        ) as llm:
            output, _, kept = generate(llm)
            answers.append(answer(output))
            hits.append(llm.engine.stats().disk_hits)
        assert bool(kept) == bool(head)
    assert hits == [0, 20, 20, 20, 20] and all(x == answers[0] for x in answers)


def test_a_head_drafts_within_a_grammar(folders, logits):
    params = greedy(
        30, temperature=5, seed=0, structured_outputs=StructuredOutputsParams(regex="[a-z]+")
    )
    model = folders["qwen3_5 with mtp"]
    output, _, kept = generate(LLM(model, speculative_config=MTP), params=params)
    assert answer(output) == answer(run(LLM(model, speculative_config=NONE), PROMPT, params))
    assert logits and kept > 9


def test_a_checkpoints_own_head_is_the_default_and_is_not_in_the_fingerprint(folders, logits):
    options = {"kv_cache_memory_bytes": 340_000}  # it decides max_model_len
    llm, bare = (LLM(folders[x], **options) for x in ("qwen3_5 with mtp", "qwen3_5"))
    assert generate(llm)[2] and logits
    without = LLM(folders["qwen3_5 with mtp"], speculative_config=NONE, **options)
    assert llm.fingerprint == without.fingerprint
    assert llm.engine.info.max_model_len == bare.engine.info.max_model_len < 512
    sizes = [
        survey(str(folders["qwen3_5 with mtp"]), EngineConfig(speculative_config=x)).footprint.fixed
        for x in (None, NONE)
    ]
    assert sizes[0] > sizes[1]


def test_a_damaged_head_is_left_out_unless_it_was_asked_for(folders, tmp_path, caplog, logits):
    model = shutil.copytree(folders["qwen3_5 with mtp"], tmp_path / "model")
    edit_tensors(model, {"mtp.fc.weight": None})
    with caplog.at_level(logging.WARNING):
        generate(LLM(model))
    assert "head" in caplog.text and "mtp.fc.weight" in caplog.text and not logits
    with pytest.raises(ValueError, match=r"lacks the tensor mtp\.fc\.weight"):
        LLM(model, speculative_config={"method": "qwen3_5_mtp"})


def test_a_head_that_does_not_fit_is_refused_with_the_cause(folders, tiny, tmp_path):
    def refused(target, cause, **drafts):
        with pytest.raises(ValueError, match=cause):
            LLM(target, speculative_config=drafts)

    head = write_eagle3(tmp_path, tiny, own=("d2t",))
    refused(tiny, "train-drafter", method="mtp")
    refused(folders["qwen3_5"], "holds no draft head", method="mtp")
    refused(tiny, "needs a model", method="eagle3")
    refused(tiny, r"lacks the tensor|reads the layers", method="eagle3", model=str(tiny))
    refused(TINY / "ouro", "this model loops", model=str(head))
    refused(folders["wide llama"], "the head is for a model of width", model=str(head))
    edit_tensors(head, {"d2t": read_tensors(head)["d2t"] + 500})
    refused(tiny, "not among the target's", model=str(head))
    edit_json(head / "config.json", eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 9]})
    refused(tiny, r"reads the layers \[0, 9\]", model=str(head))


def test_an_engine_that_only_prefills_keeps_a_head_and_no_draft_model(folders, tiny):
    heads = (None, MTP, {"model": str(folders["eagle3 for llama"])})
    for drafts in (*heads, {"model": str(tiny)}, {"method": "quantized"}):
        config = EngineConfig(speculative_config=drafts)
        assert for_prefill_only(config).speculation == (
            config.speculation if drafts in heads else None
        )
