"""`samebits.trl.GRPOTrainer` on a tiny model."""

from functools import partial

import pytest
import torch
import trl
from peft import LoraConfig
from support.driving import answer, chosen_logprobs, greedy, run
from support.reference import open_reference
from support.trainers import QUESTIONS, logged, odd_ids, trainer, weights
from transformers import TrainerCallback

from samebits import LLM, SamplingParams
from samebits.trl import GRPOTrainer


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_vllm": True, "vllm_enable_sleep_mode": True}),
        ("llama", {"top_p": 0.8, "beta": 0.1, "bf16": False, "entropy_coef": 0.01}),
        ("llama", {"beta": 0.1, "peft_config": LoraConfig(target_modules="all-linear")}),
        ("llama", {"vllm_structured_outputs_regex": "[a-zé€]{8}"}),
        ("qwen3_5", {"gradient_accumulation_steps": 2, "gradient_checkpointing": False}),
        ("mixtral", {"router_aux_loss_coef": 0.0, "top_k": 20}),
    ],
)
def test_every_importance_ratio_is_exactly_one(folders, tmp_path, family, settings):
    trained = trainer(folders[family], tmp_path, **settings)
    before, fingerprint = weights(trained), trained.llm.fingerprint
    trained.train()
    assert logged(trained, "sampling/sampling_logp_difference/max") == [0] * 3
    for end in ("min", "max"):
        assert logged(trained, f"sampling/importance_sampling_ratio/{end}") == [1] * 3
    if "beta" in settings:
        assert logged(trained, "kl")[0] == 0 < logged(trained, "kl")[-1]
    assert not torch.equal(weights(trained), before) and trained.llm.fingerprint != fingerprint


@pytest.mark.full
def test_the_reward_rises_and_a_run_repeats_even_if_it_is_resumed(tiny, tmp_path):
    saving = {"max_steps": 16, "save_strategy": "steps", "save_steps": 8}
    whole = trainer(tiny, tmp_path / "whole", **saving)
    whole.train()
    rewards = logged(whole, "reward")
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.1
    for checkpoint in (None, str(tmp_path / "whole" / "checkpoint-8")):
        again = trainer(tiny, tmp_path / "again", max_steps=16)
        again.train(checkpoint)
        assert torch.equal(weights(again), weights(whole))


LORA = {"peft_config": LoraConfig(target_modules="all-linear")}


@pytest.mark.parametrize("settings", [{"vllm_enable_sleep_mode": True}, LORA], ids=["full", "LoRA"])
def test_the_trainers_llm_is_its_latest_checkpoint(tiny, tmp_path, settings):
    def state(llm):
        return answer(run(llm, [5, 6, 7], greedy())), llm.fingerprint

    class Evaluate(TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(state(trained.llm))

    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
    trained, seen = trainer(tiny, tmp_path, **saving, **settings), []
    trained.add_callback(Evaluate())
    trained.train()
    options = {"dtype": "bfloat16", "logprobs_mode": "processed_logprobs"}
    saved = [state(LLM(tmp_path / f"checkpoint-{step}", **options)) for step in (1, 2)]
    assert seen == saved and state(trained.llm) == saved[1] != saved[0]


def through_the_llm(prompts, trained, **fields):
    """Two turns, with a token of the environment's between them."""
    params = SamplingParams(max_tokens=3, logprobs=0, **{"temperature": 0.8, "top_p": 0.9} | fields)
    result = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for first in trained.llm.generate(prompts, params, use_tqdm=False):
        [a] = first.outputs
        [b] = run(trained.llm, first.prompt_token_ids + a.token_ids + [9], params).outputs
        scores = [chosen_logprobs(x.logprobs, x.token_ids) for x in (a, b)]
        result["prompt_ids"].append(first.prompt_token_ids)
        result["completion_ids"].append([*a.token_ids, 9, *b.token_ids])
        result["logprobs"].append([*scores[0], 0.0, *scores[1]])
        result["env_mask"].append([1] * len(a.token_ids) + [0] + [1] * len(b.token_ids))
    return result


def through_the_trainer(prompts, trained):
    return trained.generate(trained.processing_class(prompts).input_ids, max_tokens=5)


@pytest.mark.parametrize("rollout_func", [through_the_llm, through_the_trainer])
@pytest.mark.full
def test_a_rollout_func_repeats_and_is_on_policy_under_top_p(tiny, tmp_path, rollout_func):
    runs = []
    for seed in (1, 1, 2):
        runs.append(
            trained := trainer(tiny, tmp_path, rollout_func=rollout_func, top_p=0.9, seed=seed)
        )
        trained.train()
        assert logged(trained, "sampling/sampling_logp_difference/max") == [0] * 3
    first, again, other = map(weights, runs)
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_run_that_is_resumed_within_a_generation_cycle_is_the_same_run(tiny, tmp_path):
    cycles = {"num_iterations": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    whole, resumed = (trainer(tiny, tmp_path / x, **cycles, **LORA) for x in ("whole", "resumed"))
    whole.train()
    resumed.train(str(tmp_path / "whole" / "checkpoint-1"))
    assert torch.equal(weights(resumed), weights(whole))


def test_what_would_make_rollouts_off_policy_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="with repetition_penalty, rollouts would not come from"):
        trainer(tiny, tmp_path, repetition_penalty=1.2)
    with pytest.raises(ValueError, match="with logit_bias and min_tokens"):
        trainer(tiny, tmp_path, generation_kwargs={"min_tokens": 1, "logit_bias": {5: 1}})
    with pytest.raises(ValueError, match="a temperature other than the trainer's"):
        trainer(tiny, tmp_path, rollout_func=partial(through_the_llm, temperature=1)).train()


def test_logprobs_entropies_and_gradients_are_like_trls_own(tiny, tmp_path):
    ids = torch.randint(5, 260, (3, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 9, [0, 0] + [1] * 5 + [0, 0], [1] * 5 + [0] * 4])
    found = []
    for kind in (GRPOTrainer, trl.GRPOTrainer):
        own = trainer(tiny, tmp_path, kind, bf16=False)
        scores = own._get_per_token_logps_and_entropies(own.model, ids, mask, 4, 2, True)[:2]
        scores = torch.stack(scores) * mask[:, -4:]
        scores.sum().backward()
        found.append((scores, own.model.lm_head.weight.grad))
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() < 5e-3 * theirs.norm()


def test_a_model_that_was_changed_in_memory(tiny, tmp_path):
    model = open_reference(tiny)
    model.resize_token_embeddings(320)
    args = trainer(tiny, tmp_path, mask_truncated_completions=True, max_completion_length=1).args
    trained = GRPOTrainer(model, odd_ids, args, QUESTIONS, engine_options={"threads": 1})
    trained.train()
    assert trained.llm.engine.info.vocab == 320 and trained.llm.engine.config.threads == 1


def test_what_it_cannot_do_is_refused(folders, tiny, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="router_aux_loss_coef"):
        trainer(folders["mixtral"], tmp_path, router_aux_loss_coef=0.1)
    with pytest.raises(ValueError, match="seed"):
        trainer(tiny, tmp_path, generation_kwargs={"seed": 1})
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    with pytest.raises(ImportError, match=r"1\.20"):
        trainer(tiny, tmp_path)
