"""RLOO, distillation, and trainers that sample on a server."""

import pytest
import torch
import trl
from peft import LoraConfig
from support.marks import full_except
from support.serving import Server
from support.trainers import GAP, logged, trainer, weights

from samebits.trl import DistillationTrainer, GRPOTrainer, RLOOTrainer

LORA = {"peft_config": LoraConfig(target_modules="all-linear")}
FLAGS = ["--enable-updates", "--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
RLOO_SETTINGS = {
    "top-p": {"top_p": 0.8, "gradient_accumulation_steps": 2},
    "plain": {},
    "LoRA": LORA,
}


@pytest.mark.parametrize("case", full_except(RLOO_SETTINGS, "top-p"))
def test_rloo_is_on_policy_and_starts_with_no_kl(tiny, tmp_path, case):
    trained = trainer(tiny, tmp_path, RLOOTrainer, beta=0.05, **RLOO_SETTINGS[case])
    before = weights(trained)
    trained.train()
    assert logged(trained, GAP) == [0] * 3 == logged(trained, "clip_ratio/region_mean")
    assert logged(trained, "kl")[0] == 0 != logged(trained, "kl")[-1]
    assert not torch.equal(weights(trained), before)


def test_distillation_is_on_policy_and_nears_its_teacher(tiny, folders, tmp_path):
    trained = trainer(
        tiny, tmp_path, DistillationTrainer, folders["stranger"], max_steps=8, top_k=20
    )
    compared, log_gap = [], trained._log_gap
    trained._log_gap = lambda *given: (compared.extend(given[0]), log_gap(*given))
    trained.train()
    assert logged(trained, GAP) == [0] * 8 and len(compared) == 64 and all(compared)
    assert logged(trained, "loss")[-1] < 0.9 * logged(trained, "loss")[0]


@pytest.mark.full
def test_a_student_that_is_its_teacher_has_no_loss(tiny, tmp_path):
    trained = trainer(tiny, tmp_path, DistillationTrainer, tiny, max_steps=1)
    trained.train()
    assert logged(trained, "loss") == [0]


@pytest.mark.parametrize("beta", full_except([0.0, 0.3, 1.0], 0.3))
def test_the_distillation_loss_and_its_gradients_are_like_trls_own(tiny, folders, tmp_path, beta):
    ids = torch.randint(5, 260, (2, 9), generator=torch.Generator().manual_seed(0))
    inputs = {"prompt_ids": ids[:, :4], "prompt_mask": torch.ones(2, 4).long()}
    inputs |= {
        "completion_ids": ids[:, 4:],
        "completion_mask": torch.tensor([[1] * 5, [1, 1, 0, 0, 0]]),
    }
    found = []
    exact = {"engine_options": {"kv_cache_dtype": "float32"}}
    for kind, options in ((DistillationTrainer, exact), (trl.DistillationTrainer, {})):
        options |= {"bf16": False, "teacher_model_init_kwargs": {"dtype": "float32"}}
        own = trainer(tiny, tmp_path, kind, folders["stranger"], beta=beta, **options)
        loss, entropy, count, _ = own._compute_loss(own.model, inputs, None)
        loss.backward()
        found.append(
            [loss.item(), entropy.item(), count.item(), *own.model.model.norm.weight.grad.tolist()]
        )
    assert found[0] == pytest.approx(found[1], rel=1e-4, abs=2e-5)


@pytest.fixture(scope="module")
def server(folders):
    """It starts with other weights than the trainer's."""
    with Server(folders["stranger"], *FLAGS, "--api-key", "made-up") as started:
        yield started


def on(server):
    remote = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    return remote | {"api_key": "made-up"}


SERVER_CASES = {
    "GRPO": (GRPOTrainer, {"top_p": 0.8, "top_k": 40}),
    "LoRA": (GRPOTrainer, LORA),
    "RLOO": (RLOOTrainer, {}),
}


@pytest.mark.parametrize("case", SERVER_CASES)
@pytest.mark.full
def test_a_run_against_a_server_is_the_run_in_one_process(tiny, server, tmp_path, case):
    (kind, settings), runs = SERVER_CASES[case], []
    for place in (on(server), {}):
        torch.manual_seed(0)  # for an adapter's first values
        runs.append(trained := trainer(tiny, tmp_path, kind, **settings, **place))
        generated = server.metric("generation_tokens_total")
        trained.train()
        assert logged(trained, GAP) == [0] * 3
        assert (server.metric("generation_tokens_total") > generated) == bool(place)
    assert torch.equal(*map(weights, runs))


def test_a_server_whose_logprobs_would_differ_is_refused(tiny, server, tmp_path):
    with pytest.raises(ValueError, match="its --dtype differs; the trainer has float32"):
        trainer(tiny, tmp_path, bf16=False, **on(server))
