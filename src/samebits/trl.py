"""TRL's GRPO, with samebits for rollouts and logprobs. It needs `samebits[trl]`."""

import copy
import logging
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from random import Random
from typing import Any

import torch
import trl

from .llm import LLM
from .params import SamplingParams, StructuredOutputsParams
from .torch import Policy

__all__ = ["GRPOTrainer"]

log = logging.getLogger(__name__)

SUPPORTED = "1.20."  # it builds on methods that TRL does not promise to keep
IMAGES = "samebits trains on text only, and a prompt has an image"


class GRPOTrainer(trl.GRPOTrainer):
    """It takes TRL's arguments, and `engine_options` for its `llm`.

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
        self.llm, self.policy = self.vllm_generation.llm, self.vllm_generation.policy
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1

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
        sequences = [ids[own] for ids, own in zip(input_ids, is_token, strict=True)]
        lengths = is_scored.sum(1).tolist()
        masks: list[Any] = [None] * len(sequences)
        if (padded := others.get("sampling_mask")) is not None:
            pairs = zip(padded, lengths, strict=True)
            masks = [[ids[ids >= 0] for ids in own[:length]] for own, length in pairs]
        scores, size = [], batch_size or len(sequences)
        for own in (slice(start, start + size) for start in range(0, len(sequences), size)):
            arguments = (sequences[own], self.temperature, lengths[own], masks[own])
            scores += self.policy._scores(*arguments, with_entropies=compute_entropy)
        # A batch whose completions are all masked must still have a backward pass.
        table = torch.zeros(*is_scored.shape, 1 + compute_entropy, requires_grad=True)
        table = table.index_put((is_scored.cpu(),), torch.cat(scores)).to(input_ids.device)
        return table[..., 0], table[..., 1] if compute_entropy else None, None


class Rollouts:
    """Stands where TRL has its `VLLMGeneration`."""

    def __init__(self, trainer: GRPOTrainer, options: Mapping[str, Any]) -> None:
        args, model = trainer.args, trainer.accelerator.unwrap_model(trainer.model)
        self._params = params = _sampling_params(trainer)
        is_truncated = (params.top_k or 0) > 0 or params.top_p < 1 or params.min_p > 0
        self.return_sampling_mask = is_truncated and params.temperature > 0
        self._trainer, self._calls = trainer, Counter[tuple[int, int, bool]]()
        # The model may have been changed since it was loaded, so the engine starts from its config.
        self._folder = tempfile.TemporaryDirectory()
        model.config.save_pretrained(self._folder.name)
        trainer._tokenizer.save_pretrained(self._folder.name)
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else model.dtype
        usual = {"dtype": str(dtype).removeprefix("torch."), "device": "cpu"}
        self.llm = LLM(
            self._folder.name,
            load_format="dummy",
            logprobs_mode="processed_logprobs",
            return_sampling_mask=self.return_sampling_mask,
            **{**usual, "max_model_len": args.vllm_max_model_length, **options},
        )
        self.policy = Policy(self.llm, model, recompute=args.gradient_checkpointing)
        self.policy.sync()

    def sync_weights(self) -> None:
        self.policy.sync()

    def generate(
        self,
        prompts: list[list[int]],
        images: list[Any] | None,
        num_generations: int,
        profiler: AbstractContextManager[Any],
    ) -> tuple[Any, ...]:
        """A prompt is already there once for each of its generations."""
        if any(images or ()):
            raise ValueError(IMAGES)
        seeds = self._next_seeds()
        params = [replace(self._params, seed=seeds.getrandbits(53)) for _ in prompts]
        self.policy.sync()  # a reference pass may have left the adapter off
        self.llm.wake_up()
        with profiler:
            outputs = self.llm.generate(prompts, params, use_tqdm=False)
        if self._trainer.args.vllm_enable_sleep_mode:
            self.llm.sleep()  # the policy needs the weights
        choices: list[Any] = [output.outputs[0] for output in outputs]
        if any(choice.finish_reason == "error" for choice in choices):
            raise RuntimeError(next(x.stop_reason for x in choices if x.finish_reason == "error"))
        tokens = [choice.token_ids for choice in choices]
        logprobs = [
            [[own[token].logprob] for token, own in zip(x.token_ids, x.logprobs, strict=True)]
            for x in choices
        ]
        masks = [x.sampling_mask.token_ids for x in choices] if self.return_sampling_mask else None
        return prompts, tokens, logprobs, None, masks

    def _next_seeds(self) -> Random:
        """They follow from the step, so neither resuming nor evaluating changes a run."""
        trainer = self._trainer
        moment = (trainer.args.seed, trainer.state.global_step, trainer.model.training)
        self._calls[moment] += 1
        return Random(f"{moment} {self._calls[moment]}")


def _sampling_params(trainer: GRPOTrainer) -> SamplingParams:
    args = trainer.args
    given: dict[str, Any] = {
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        "max_tokens": args.max_completion_length,
        "stop_token_ids": trainer.eos_token_ids,
    } | (args.generation_kwargs or {})
    given["logprobs"] = 0
    if regex := args.vllm_structured_outputs_regex:
        given["structured_outputs"] = StructuredOutputsParams(regex=regex)
    params = SamplingParams(**given)
    if params.n != 1 or params.seed is not None:
        raise ValueError("generation_kwargs may have neither n nor seed, which the trainer sets")
    if (params.structured_outputs or params.allowed_token_ids) and (params.top_k or 0) <= 0:
        params.top_k = 2**31 - 1  # it cuts nothing, but the mask then shows what was allowed
    unseen = ("presence_penalty", "frequency_penalty", "logit_bias", "bad_words", "min_tokens")
    is_skewed = params.repetition_penalty != 1 or params.temperature != args.temperature
    if is_skewed or any(getattr(params, name) for name in unseen):
        log.warning("The policy sees no penalty, bias or ban, so rollouts will be off-policy")
    return params
