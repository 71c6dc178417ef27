"""GRPO. TRL itself logs the importance ratios and the gap."""

from typing import Any

import trl

from .trainer import OnSamebits

TOOL_MASK, SAMPLING_MASK = 2, 5  # their places in what TRL's `_generate` returns


class GRPOTrainer(OnSamebits, trl.GRPOTrainer):
    """TRL's GRPOTrainer on samebits."""

    def generate(self, prompt_ids: list[list[int]], **overrides: Any) -> dict[str, Any]:
        """One completion for each prompt, under the trainer's sampling settings and seeds.

        The result has the keys that a `rollout_func` must return. `overrides` are fields of
        `SamplingParams`, such as `max_tokens` or `stop`.
        """
        samples = self.vllm_generation.sample(prompt_ids, overrides)
        tokens, logprobs = [x.tokens for x in samples], [x.logprobs for x in samples]
        return {"prompt_ids": prompt_ids, "completion_ids": tokens, "logprobs": logprobs}

    def _generate(self, prompts: list[Any]) -> Any:
        """Generate as TRL does, and put back the sampling masks that TRL drops from a
        `rollout_func`.
        """
        if self.rollout_func is None:
            return super()._generate(prompts)
        with self.vllm_generation.recording() as recorded:
            generated = list(super()._generate(prompts))
        generated[SAMPLING_MASK] = recorded.masks(generated[0], generated[1], generated[TOOL_MASK])
        return tuple(generated)
