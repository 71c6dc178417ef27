"""A model of each kind against transformers or the CPU, and each job that is not generating text.

On a GPU every family runs. The interpreter takes those that have every operation between them.
"""

import numpy as np
import pytest
from support.cuda import NATIVE
from support.driving import answer, chosen_logprobs, greedy, poison_new_blocks, random_tokens, run
from support.families import CONFIGS, TRAINABLE
from support.gguf_files import converted, rewrite
from support.heads import MTP_FAMILIES, record_logits
from support.images import VISION, picture, seeing
from support.low_bit import write_experts_model
from support.marks import full_except
from support.pooling import reference_rows, save_with_head
from support.reference import error_against_transformers, open_reference
from support.training import Rollouts, lists, nudge, with_lora, write_adapter

from samebits import LLM, PoolingParams
from samebits.backends.cuda.backend import CudaBackend
from samebits.torch import Policy

FEW = ["gemma2", "gemma4", "gpt2", "gpt_oss", "qwen3_5_moe", "granite_hybrid", "lfm2_moe"]
FEW += ["inkling2_loop", "deepseek_v32", "qwen4_moe", "glm5_next", "deepseek_v4"]
PROMPT, SCORING = random_tokens(70 if NATIVE else 9), greedy(1, prompt_logprobs=0)
EXACT = {"kv_cache_dtype": "float32"}
ONE_TILE = {"idefics3": {"do_image_splitting": False}}


def engine(folder, device="cuda", **options):
    usual = {"max_model_len": 128, "max_num_batched_tokens": 128}
    return LLM(folder, device=device, **usual | options)


def scores(llm, prompt=PROMPT, **options):
    output = run(llm, prompt, SCORING, **options)
    return np.array(chosen_logprobs(output.prompt_logprobs, output.prompt_token_ids))


@pytest.mark.parametrize("family", CONFIGS if NATIVE else FEW)
def test_a_family_follows_transformers(folders, family):
    llm = engine(folders[family], **EXACT)
    poison_new_blocks(llm)
    assert error_against_transformers(folders[family], llm, PROMPT, 6 if NATIVE else 1) < 1e-3


@pytest.mark.parametrize("family", VISION)
@pytest.mark.full
def test_images_follow_the_cpu_and_a_chunk_may_end_in_one(folders, family):
    prompt = seeing(family, "A", picture(9, 9), "?")
    options = EXACT | {"mm_processor_kwargs": None if NATIVE else ONE_TILE.get(family)}
    whole, expected = (
        scores(engine(folders[family], x, **options), prompt) for x in ("cuda", "cpu")
    )
    assert whole == pytest.approx(expected, abs=1e-3)
    chunked = engine(folders[family], max_num_batched_tokens=len(whole) - 2, **options)
    assert (scores(chunked, prompt) == whole).all()


@pytest.mark.parametrize("family", full_except(["roberta", "mpnet", "modernbert"], "roberta"))
def test_an_encoder_follows_transformers_in_any_batch(family, tmp_path):
    head, changes = (
        "ForSequenceClassification",
        {"classifier_pooling": "mean", "local_attention": 6},
    )
    llm, prompts = engine(save_with_head(tmp_path, family, head, **changes)), [PROMPT, PROMPT[:4]]
    params = PoolingParams(task="classify", use_activation=False)
    together = llm.encode([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)
    assert answer(together[1]) == answer(run(llm, prompts[1], params))
    expected = reference_rows(tmp_path, PROMPT, head)
    assert together[0].outputs.data == pytest.approx(expected, abs=0.1 if NATIVE else 0.01)
    assert engine(tmp_path, **EXACT).fingerprint != llm.fingerprint


def test_a_quantised_file_follows_the_cpu(tmp_path):
    file = tmp_path / "small.gguf"
    rewrite(converted("mixtral", tmp_path), file, lambda name: "Q8_0" * ("exps" in name) or None)
    prompt = [token % 48 for token in PROMPT]
    found, expected = (scores(engine(file, x, **EXACT), prompt) for x in ("cuda", "cpu"))
    assert found == pytest.approx(expected, abs=2e-3)


def test_an_adapter_over_quantised_weights_follows_the_cpu(tiny, tmp_path):
    lora, options = write_adapter(tmp_path, tiny), EXACT | {"quantization": "int8"}
    llm = engine(tiny, **options)
    expected = scores(engine(tiny, "cpu", **options), lora_request=lora)
    assert scores(llm, lora_request=lora) == pytest.approx(expected, abs=1e-2)
    assert scores(llm) != pytest.approx(expected, abs=1e-1)


def test_a_quantised_copy_drafts(tiny):
    drafts = {"method": "quantized", "num_speculative_tokens": 2, "adaptive": False}
    llm, params = engine(tiny, speculative_config=drafts), greedy(3, allowed_token_ids=[70])
    assert answer(run(llm, [9], params)) == answer(run(engine(tiny), [9], params))
    assert llm.engine.last_step.accepted


@pytest.mark.parametrize(
    "family", full_except(["llama", *MTP_FAMILIES[: 99 if NATIVE else 1]], "llama")
)
def test_a_head_follows_the_cpu_and_changes_no_answer(folders, family, monkeypatch):
    model, drafts = folders["llama"], {"model": str(folders["eagle3 for llama"])}
    if family != "llama":
        model, drafts = folders[f"{family} with mtp"], {"method": "mtp"}
    drafts |= {"num_speculative_tokens": 2, "adaptive": False}
    logits, seen, params = record_logits(monkeypatch), [], greedy(4)
    for device in ("cpu", "cuda"):
        options = {"speculative_config": drafts, "block_size": 4} | EXACT
        output = run(engine(model, device, **options), PROMPT[:5], params)
        seen.append(dict(logits))
        logits.clear()
    assert answer(output) == answer(run(engine(model, **EXACT), PROMPT[:5], params))
    assert seen[0] and seen[0].keys() == seen[1].keys()
    np.testing.assert_allclose(*(list(x.values()) for x in seen), atol=2e-3)


@pytest.mark.full
def test_low_bit_types_are_widened(tmp_path):
    file = write_experts_model(tmp_path / "low.gguf", "Q2_K", ffn_down_exps="IQ2_XXS")
    llm = engine(file, **EXACT)
    assert not any(x.spec.stored_formats for x, _ in llm.engine.parts.weights.ledger.matrices)
    assert scores(llm, [5, 6, 7]) == pytest.approx(scores(engine(file, "cpu"), [5, 6, 7]), abs=0.1)


@pytest.mark.parametrize(
    "options",
    [{"kv_cache_dtype": "int8"}, {"map_weights": True}, {"weights_memory_bytes": 1 << 30}]
    + [{f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline")],
)
def test_what_only_a_cpu_has_is_refused_by_name(tiny, options):
    with pytest.raises(
        ValueError, match=r"(int8\"|weights|bytes|ranks) is implemented only on a CPU"
    ):
        engine(tiny, **options)


def test_an_update_during_a_sleep_gives_the_bits_of_a_load(folders):
    llm = engine(folders["llama"])
    before = scores(llm)
    cache = next(iter(llm.engine.parts.executor.runner.caches.kv.values())).data
    llm.sleep(level=2)
    assert cache.untyped_storage().nbytes() == 0
    llm.wake_up()
    llm.update_weights(folders["stranger"])
    assert (scores(llm) == scores(engine(folders["stranger"]))).all()
    assert (scores(llm) != before).all()


@pytest.mark.parametrize("family", TRAINABLE if NATIVE else ["granite_hybrid", "gemma4"])
def test_a_policy_has_the_rollouts_bits(folders, family, monkeypatch):
    modes = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    llm, model = engine(folders[family], **modes), nudge(open_reference(folders[family]))
    if family == "granite_hybrid":
        model = with_lora(model, target_modules=["q_proj", "lm_head"])
    policy = Policy(llm, model)
    policy.sync()
    rollouts = Rollouts(llm, [PROMPT[:3]], max_tokens=12 if NATIVE else 2, top_k=20)
    for crossing in ("upload", "download"):
        monkeypatch.delattr(CudaBackend, crossing)
    [logprobs] = rollouts.scored_by(policy)
    assert logprobs.is_cuda == NATIVE
    assert lists([logprobs]) == rollouts.logprobs
    logprobs.sum().backward()
    assert any(x.grad is not None and x.grad.any() for x in model.parameters())
