"""A policy keeps its activations, gradients and unchanged weights on the engine's device."""

import pytest
import torch
from support.checkpoints import LOOPED
from support.elsewhere import ELSEWHERE, Far, second_device
from support.families import TRAINABLE
from support.marks import full_except
from support.training import PROMPTS, Rollouts, assert_close, lists

from samebits import LLM
from samebits.torch import Policy, digests
from samebits.torch.bridge import HostBridge


def gradients(policy, rollouts):
    logprobs = rollouts.scored_by(policy)
    assert lists(logprobs) == rollouts.logprobs
    torch.cat(logprobs).sum().backward()
    return {name: x.grad for name, x in policy.model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("family", full_except([*LOOPED, *TRAINABLE], "ouro", "qwen3_5_moe"))
def test_nothing_but_checksums_comes_to_the_host(folders, family, monkeypatch):
    modes = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    llm = LLM(folders[family], max_model_len=128, **modes)
    exits = {"exit_threshold": 0.6} if family == "ouro" else {}
    rollouts = Rollouts(llm, PROMPTS[1:], top_k=20, **exits)
    expected = gradients(Policy(llm), rollouts)

    upload, download = HostBridge.from_torch, HostBridge.to_torch
    monkeypatch.setattr(HostBridge, "place", ELSEWHERE)
    monkeypatch.setattr(HostBridge, "from_torch", lambda bridge, rows: upload(bridge, rows.near))
    monkeypatch.setattr(HostBridge, "to_torch", lambda *given: Far(download(*given)))
    monkeypatch.setattr(digests, "RUN", 1 << 14)
    with second_device() as fetched:
        (policy := Policy(llm)).sync()
        fetched.clear()
        found = gradients(policy, rollouts)
    assert 0 < sum(fetched) < 0.01 * sum(x.nbytes for x in policy.model.parameters())
    assert_close({name: x.near for name, x in found.items()}, expected)


def test_a_digest_made_on_a_device_sees_one_changed_bit_and_a_swap():
    values = torch.arange(600_000, dtype=torch.int32)
    changed = values.clone()
    changed[-1] ^= 1 << 30
    swapped = torch.cat([values[:2].flip(0), values[2:]])
    with second_device():
        found = [digests.digest(Far(x)) for x in (values, values.clone(), changed, swapped)]
    assert found[0] == found[1] and len(set(found)) == 3
