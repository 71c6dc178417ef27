"""An updated engine against a fresh load."""

import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import (
    BF16,
    LOOPED,
    ORDINARY,
    edit_json,
    edit_tensors,
    read_tensors,
    write_model,
)
from support.driving import answer, drain, greedy, ids, random_tokens, run
from support.families import CONFIGS, TRAINABLE
from support.images import VISION, picture, seeing
from support.pooling import ENCODERS
from support.reference import open_reference
from support.training import nudge

from samebits import LLM, PoolingParams
from samebits.engine.request import ResumeState

PROMPT, PARAMS = random_tokens(40), greedy(6)
HEAD = "lm_head.weight"


def state(llm, prompt=PROMPT, params=PARAMS):
    output = run(llm, prompt, params)
    return answer(output), output.fingerprint, llm.fingerprint


def fresh(folder, prompt=PROMPT, params=PARAMS, **options):
    with LLM(folder, **options) as llm:
        return state(llm, prompt, params)


def changed_copy(folder, to, only=""):
    """Copy a model with changed tensors. Returns those in float32, before the copy's rounding."""
    shutil.copytree(folder, to)
    random, old = np.random.default_rng(0), read_tensors(folder)
    new = {
        name: (x + random.normal(0, 0.02, x.shape)).astype(np.float32)
        for name, x in old.items()
        if only in name and x.dtype.kind != "i" and "ngram_embedding" not in name
    }
    if HEAD in new and "transformer.wte.weight" in new:
        new[HEAD] = new["transformer.wte.weight"]
    for path in to.glob("model*.safetensors*"):
        path.unlink()
    edit_tensors(to, old | {name: x.astype(old[name].dtype) for name, x in new.items()})
    return new


@pytest.mark.parametrize("family", [*ORDINARY, *CONFIGS, *LOOPED, *VISION, *ENCODERS])
def test_each_family_from_arrays_and_from_a_folder(folders, family, tmp_path):
    folder, new = folders[family], changed_copy(folders[family], tmp_path / "new")
    prompt = seeing(family, "See", picture(40, 16)) if family in VISION else PROMPT
    asked = (prompt, PoolingParams() if family in ENCODERS else PARAMS)
    with LLM(folder) as llm:
        before = state(llm, *asked)  # and it fills the caches
        llm.update_weights(iter(new.items()))
        after = state(llm, *asked)
        assert after == fresh(tmp_path / "new", *asked)
        assert all(old != now for old, now in zip(before, after, strict=True))
        llm.update_weights(folder)
        assert state(llm, *asked) == before


@pytest.mark.parametrize("family", ["llama", *TRAINABLE])
def test_each_family_from_a_state_dict(folders, family, tmp_path):
    model = nudge(open_reference(folders[family]))
    with LLM(folders[family]) as llm:
        llm.update_weights(model.state_dict())
        model.bfloat16().save_pretrained(tmp_path)
        (tmp_path / "generation_config.json").unlink()
        for path in folders[family].glob("*.json"):
            shutil.copy(path, tmp_path)
        assert state(llm) == fresh(tmp_path)


@pytest.mark.parametrize("only", ["k_proj", "layers.1.mlp", "norm", "experts.1.", "embed"])
@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_some_tensors(folders, tmp_path, only, options):
    new = changed_copy(folders["qwen3_moe"], tmp_path / "new", only)
    with LLM(folders["qwen3_moe"], **options) as llm:
        llm.update_weights([(name, torch.from_numpy(x)) for name, x in new.items()])
        assert state(llm) == fresh(tmp_path / "new", **options)


def test_an_iterator_may_fill_one_buffer_again(llm, tiny, tmp_path):
    new, buffer = changed_copy(tiny, tmp_path / "new", "layernorm"), np.empty(100, BF16)

    def pairs():
        for name, buffer[...] in new.items():
            yield f"module._orig_mod.{name}", buffer

    llm.update_weights(pairs())
    assert state(llm) == fresh(tmp_path / "new")


def failing():
    raise OSError("the network broke")
    yield


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([("model.nothing.weight", np.zeros(3))], "no tensor model.nothing.weight"),
        ([(HEAD, np.zeros((100, 301)))], r"lm_head.weight has shape \(100, 301\)"),
        ([(HEAD, torch.full((301, 100), torch.nan))], "lm_head.weight has a NaN"),
        ([(HEAD, np.full((301, 100), 1e300))], "too large"),
        ([(HEAD, np.zeros((301, 100), int))], "must be floats"),
        ([("model.norm.weight", np.zeros(100))], "model.norm.weight twice"),
        ([HEAD], "pair"),
        (failing(), "the network broke"),
    ],
)
def test_a_bad_update_leaves_the_weights_whole(llm, tiny, tmp_path, last, message):
    before, new = state(llm), changed_copy(tiny, tmp_path / "new", "model.")
    with pytest.raises((ValueError, OSError), match=message):
        llm.update_weights(pair for part in (new.items(), last) for pair in part)
    llm.reset_prefix_cache()
    assert state(llm) == before


def test_what_is_no_update(llm, tmp_path):
    cases = [
        ([], "none of"),
        (7, "a folder"),
        (tmp_path / "x", "not a folder"),
        (tmp_path, "safet"),
    ]
    for given, message in cases:
        with pytest.raises(ValueError, match=message):
            llm.update_weights(given)


def test_running_requests_finish_on_the_old_weights(llm, tiny, folders):
    before = state(llm)
    llm.engine.add_request("old", ids(PROMPT), PARAMS)
    assert not llm.engine.step()[0].finished
    llm.update_weights(folders["stranger"])
    llm.engine.add_request("new", ids(PROMPT), PARAMS)
    outputs, _ = drain(llm.engine)
    assert (answer(outputs["old"]), outputs["old"].fingerprint) == before[:2]
    assert (answer(outputs["new"]), outputs["new"].fingerprint) == fresh(folders["stranger"])[:2]
    assert outputs["new"].num_cached_tokens == 0


def resident():
    with open("/proc/self/statm") as numbers:
        return int(numbers.read().split()[1]) * 4096


def test_sleep_frees_the_cache_and_then_the_weights(tmp_path):
    sizes = {"vocab_size": 50_000, "hidden_size": 256, "num_key_value_heads": 4, "head_dim": 256}
    with LLM(write_model(tmp_path, **sizes), kv_cache_dtype="float32") as llm:
        before = state(llm)
        llm.generate([random_tokens(500, x) for x in range(6)], greedy(1), use_tqdm=False)
        for level, least in ((1, 6 * 500 * 2 * 2 * 1024 * 4), (2, 2 * 50_000 * 256 * 1.5)):
            awake = resident()
            llm.sleep(level)
            assert awake - resident() > 0.9 * least
        llm.wake_up()
        assert state(llm) == before


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5", "huginn"])
def test_waking_gives_the_same_bits(folders, family, level):
    drafts = {"method": "draft_model", "model": folders["lfm2"], "num_speculative_tokens": 3}
    with LLM(folders[family], speculative_config=drafts, quantization="int8") as llm:
        before = state(llm)
        llm.sleep(level)
        for tags in (["weights"], ["kv_cache"]):
            with pytest.raises(ValueError, match="asleep"):
                state(llm)
            llm.wake_up(tags)
        assert state(llm) == before


def test_a_deep_sleep_never_brings_back_older_weights(llm, folders):
    llm.update_weights(folders["stranger"])
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.wake_up()
    with pytest.raises(ValueError, match="update the weights"):
        state(llm)
    llm.update_weights(folders["stranger"])
    assert state(llm) == fresh(folders["stranger"])


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"rope_theta": 5e5}, "config.json .*rope_theta"),
        (
            "config.json",
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            "config.json .*rope_scaling",
        ),
        ("config.json", {"rms_norm_eps": 0.1}, "config.json .*rms_norm_eps"),
        ("config.json", {"hidden_act": "gelu"}, "config.json .*hidden_act"),
        ("generation_config.json", {"eos_token_id": 9}, "end tokens"),
        ("generation_config.json", {"temperature": 0.1}, "sampling settings"),
        ("tokenizer_config.json", {"chat_template": "{{ 1 }}"}, "chat template"),
        ("added_tokens.json", {"new": 261}, "tokenizer"),
    ],
)
def test_a_folder_that_would_load_as_another_model_is_refused(
    llm, tiny, tmp_path, file, change, cause
):
    before = state(llm)
    changed_copy(tiny, tmp_path / "new")
    edit_json(tmp_path / "new" / file, **change)
    with pytest.raises(ValueError, match=f"takes only tensors, but .* {cause}"):
        llm.update_weights(tmp_path / "new")
    assert state(llm) == before


@pytest.mark.parametrize("family", [*ORDINARY, *CONFIGS])
def test_a_config_that_transformers_has_only_rewritten_is_the_same_model(folders, family, tmp_path):
    model = nudge(open_reference(folders[family]))
    model.config.use_cache, model.config.attention_dropout = False, 0.1
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    with LLM(folders[family]) as llm:
        llm.update_weights(tmp_path)
        assert state(llm)[0] == fresh(tmp_path, tokenizer=folders[family])[0]


def test_tied_tensors_that_disagree_are_named_as_they_were_given(folders):
    tensors = read_tensors(folders["huginn"])
    embedding = tensors["transformer.wte.weight"]
    with pytest.raises(ValueError, match=r"transformer\.wte\.weight differs from lm_head\.weight"):
        LLM(folders["huginn"]).update_weights(
            {HEAD: embedding * 2, "transformer.wte.weight": embedding}
        )


def test_a_snapshot_from_before_an_update_is_refused_and_a_later_one_is_taken(llm, tiny, tmp_path):
    def prefill(engine):
        checked = engine.intake.check(ids(PROMPT), PARAMS)
        engine.submit([request := engine.build("r", checked, ResumeState(prefill_only=True))])
        [choice] = drain(engine)[0]["r"].outputs
        history = ([(choice.token_ids[0], 1)],)
        return checked, ResumeState(history=history, snapshot=request.snapshot)

    before = prefill(llm.engine)
    changed_copy(tiny, tmp_path / "new")
    llm.update_weights(tmp_path / "new")
    with pytest.raises(ValueError, match="the snapshot's fingerprint is"):
        llm.engine.build("old", *before)
    with LLM(tmp_path / "new", block_size=4) as other:
        assert llm.engine.build("new", *prefill(other.engine)).snapshot
