"""`samebits.trl.GRPOTrainer` on a tiny model."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from support.reference import open_reference

from samebits.trl import GRPOTrainer

QUESTIONS = Dataset.from_dict({"prompt": ["a" * length for length in range(1, 33)]})


def odd_ids(completion_ids, **_):
    return [sum(token % 2 for token in own) / len(own) for own in completion_ids]


def trainer(model, folder, kind=GRPOTrainer, peft_config=None, **settings):
    usual = {"max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1, "max_completion_length": 8}
    usual |= {"per_device_train_batch_size": 8, "num_generations": 4, "temperature": 0.8}
    usual |= {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    args = trl.GRPOConfig(str(folder), **usual | settings)
    return kind(str(model), odd_ids, args, QUESTIONS, peft_config=peft_config)


def logged(trained, name):
    return [entry[name] for entry in trained.state.log_history if name in entry]


def weights(trained):
    return torch.cat([parameter.detach().flatten() for parameter in trained.model.parameters()])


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
    assert not torch.equal(weights(trained), before) and trained.llm.fingerprint != fingerprint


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
