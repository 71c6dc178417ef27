"""One policy-gradient step, in which the trainer's logprobs are the rollouts' own.

pip install ".[torch]" && python examples/rl_step.py [MODEL]
"""

import sys

import torch

from samebits import LLM, SamplingParams
from samebits.torch import Policy

TEMPERATURE = 0.8


def policy_loss(logprobs, advantages):
    return -(advantages * torch.stack([sequence.mean() for sequence in logprobs])).mean()


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with LLM(model, logprobs_mode="processed_logprobs") as llm:
        policy = Policy(llm)
        optimiser = torch.optim.SGD(policy.model.parameters(), lr=1e-4)

        params = SamplingParams(n=4, max_tokens=12, temperature=TEMPERATURE, logprobs=0, seed=0)
        [group] = llm.generate("The sea is", params, use_tqdm=False)
        rewards = torch.tensor([-float(len(choice.text)) for choice in group.outputs])  # be brief
        advantages = rewards - rewards.mean()

        sequences = [group.prompt_token_ids + choice.token_ids for choice in group.outputs]
        lengths = [len(choice.token_ids) for choice in group.outputs]
        logprobs = policy.logprobs(sequences, TEMPERATURE, completion_lengths=lengths)
        for choice, own in zip(group.outputs, logprobs, strict=True):
            sampled = zip(choice.token_ids, choice.logprobs, strict=True)
            assert own.tolist() == [entries[token].logprob for token, entries in sampled]

        loss = policy_loss(logprobs, advantages)
        loss.backward()
        optimiser.step()
        policy.sync()
        print(f"The weights went from {group.fingerprint} to {llm.fingerprint}")

        logprobs = policy.logprobs(sequences, TEMPERATURE, completion_lengths=lengths)
        print(f"That took the loss from {loss:.5f} to {policy_loss(logprobs, advantages):.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
