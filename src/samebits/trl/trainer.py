"""The trainer: TRL's own, with the engine's rollouts and the policy's logprobs."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import trl

from .rollouts import IMAGES, Rollouts

SUPPORTED = "1.20."  # the trainer builds on methods that TRL does not promise to keep
# A checkpoint within a generation cycle holds the rollouts that later steps still train on.
SAVED_ROLLOUTS, SAVED_ROLLOUTS_VERSION = "samebits_rollouts.pt", 1
TOOL_MASK, SAMPLING_MASK = 2, 5  # their places in what TRL's `_generate` returns


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's GRPOTrainer on samebits. It takes TRL's arguments, and `engine_options` for its `llm`.

    TRL sees an engine in its own process, as with `use_vllm`, and logs the importance ratios.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        engine_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if not trl.__version__.startswith(SUPPORTED):
            raise ImportError(f"samebits supports trl {SUPPORTED}x, and this is {trl.__version__}")
        if args is not None:
            args = copy.copy(args)
            args.use_vllm = False
        super().__init__(model, reward_funcs, args, *others, **keywords)
        if self.accelerator.num_processes > 1:
            raise ValueError("samebits trains in one process, which uses all the cores")
        if self.aux_loss_enabled:
            raise ValueError("samebits has no router loss; set router_aux_loss_coef=0")
        self.vllm_generation = Rollouts(self, engine_options or {})
        self.callback_handler.callbacks.insert(0, _Synchronise(self.vllm_generation))
        self.llm, self.policy = self.vllm_generation.llm, self.vllm_generation.policy
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1

    def generate(self, prompt_ids: list[list[int]], **overrides: Any) -> dict[str, Any]:
        """One completion for each prompt, under the trainer's sampling settings and seeds.

        The result has the keys that a `rollout_func` must return. `overrides` are fields of
        `SamplingParams`, such as `max_tokens` or `stop`.
        """
        tokens, logprobs, _ = self.vllm_generation.sample(prompt_ids, overrides)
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

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._step % (self.args.steps_per_generation * self.num_iterations):
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"version": SAVED_ROLLOUTS_VERSION, "step": self._step}
            torch.save(saved | {"batches": self._buffered_inputs}, folder / SAVED_ROLLOUTS)
        super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        path = Path(resume_from_checkpoint, SAVED_ROLLOUTS)
        if path.exists() and not self.args.ignore_data_skip:
            saved = torch.load(path, self.accelerator.device, weights_only=True)
            if saved["version"] != SAVED_ROLLOUTS_VERSION:
                raise ValueError(f"{path} is of version {saved['version']}, from a later release")
            self._step, self._buffered_inputs = saved["step"], saved["batches"]

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **others: Any,
    ) -> Any:
        if model is self.ref_model:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, batch_size, **others
            )
        if others.get("pixel_values") is not None:
            raise ValueError(IMAGES)
        is_token = attention_mask.bool()
        is_scored = is_token[:, -logits_to_keep:]
        sequences = [ids[present] for ids, present in zip(input_ids, is_token, strict=True)]
        lengths = is_scored.sum(1).tolist()
        masks: list[Any] = [None] * len(sequences)
        if (padded := others.get("sampling_mask")) is not None:
            pairs = zip(padded, lengths, strict=True)
            masks = [[ids[ids >= 0] for ids in row_masks[:length]] for row_masks, length in pairs]
        scores, size = [], batch_size or len(sequences)
        for chunk in (slice(start, start + size) for start in range(0, len(sequences), size)):
            arguments = (sequences[chunk], self.temperature, lengths[chunk], masks[chunk])
            scores += self.policy._scores(*arguments, with_entropies=compute_entropy)
        # A batch whose completions are all masked must still have a backward pass.
        table = torch.zeros(*is_scored.shape, 1 + compute_entropy, requires_grad=True)
        table = table.index_put((is_scored.cpu(),), torch.cat(scores)).to(input_ids.device)
        return table[..., 0], table[..., 1] if compute_entropy else None, None


class _Synchronise(transformers.TrainerCallback):
    """Gives the engine the model's weights whenever they may have changed. It is the first
    callback, so that the user's callbacks and later code find the current model in `trainer.llm`.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._rollouts.sync_weights()

    on_optimizer_step = on_evaluate = on_train_end = on_train_begin
