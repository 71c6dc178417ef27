"""Samples a trainer's rollouts from an engine that has the trainer's weights."""

import contextlib
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from random import Random
from typing import Any

import torch

from ..intake.seeds import SEED_BITS
from ..params import SamplingParams, StructuredOutputsParams
from ..torch import Policy
from .model_files import save_model_files
from .recording import RecordedSamples, RecordingLLM, Sample, is_truncated, require_on_policy
from .remote import RemoteSampler

IMAGES = "samebits trains on text only, and a prompt has an image"
KEEPS_ALL = 2**31 - 1  # as top_k it cuts nothing, but the mask then shows what was allowed


def engine_of(model: Any, trainer: Any, options: Mapping[str, Any]) -> RecordingLLM:
    """An engine of a model's shape, which still lacks that model's weights.

    The model may have been changed since it was loaded, so the engine starts from its config.
    """
    args, folder = trainer.args, tempfile.TemporaryDirectory()
    save_model_files(model, trainer.processing_class, folder.name)
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else model.dtype
    usual = {"dtype": str(dtype).removeprefix("torch."), "device": "cpu", "seed": args.seed}
    usual["max_model_len"] = args.vllm_max_model_length
    llm = RecordingLLM(
        folder.name, load_format="dummy", logprobs_mode="processed_logprobs", **{**usual, **options}
    )
    weakref.finalize(llm.engine, folder.cleanup)
    return llm


class Rollouts:
    """A replacement for TRL's `VLLMGeneration`."""

    def __init__(
        self, trainer: Any, options: Mapping[str, Any], server: RemoteSampler | None
    ) -> None:
        """With a server, the engine here gives only the policy's logprobs."""
        args, model = trainer.args, trainer.accelerator.unwrap_model(trainer.model)
        self._trainer, self._calls = trainer, Counter[tuple[int, int, bool]]()
        self._params = params = self._on_policy(_sampling_params(trainer))
        self.return_sampling_mask = is_truncated(params) and params.temperature > 0

        has_rollout_func = getattr(trainer, "rollout_func", None) is not None
        masks = {"return_sampling_mask": self.return_sampling_mask or has_rollout_func}
        self.llm, self._server = engine_of(model, trainer, {**options, **masks}), server
        self.latest: list[Sample] = []
        if any(len(banned) > 1 for banned in self.llm.engine.info.banned):
            raise ValueError(
                "the policy cannot follow bad_words_ids of several tokens; remove them from the "
                "model's generation_config"
            )
        self.policy = Policy(self.llm, model, recompute=args.gradient_checkpointing)
        self.sync_weights()

    def sync_weights(self) -> None:
        """Leave the engine ready to generate from the model as it is now."""
        self.policy.sync()
        self.llm.wake_up()
        if self._server:
            self._server.sync(self.llm, self.policy)

    def generate(
        self,
        prompts: list[list[int]],
        images: list[Any] | None,
        num_generations: int,
        profiler: AbstractContextManager[Any] | None = None,
    ) -> tuple[Any, ...]:
        """Generate for TRL, which has already repeated each prompt once for each generation."""
        if any(images or ()):
            raise ValueError(IMAGES)
        with profiler or contextlib.nullcontext():
            self.latest = samples = self.sample(prompts, {})
        if self._trainer.args.vllm_enable_sleep_mode:
            self.llm.sleep()  # the policy needs the weights
        nested = [[[logprob] for logprob in sample.logprobs] for sample in samples]
        masks = [sample.masks for sample in samples] if self.return_sampling_mask else None
        return prompts, [list(sample.tokens) for sample in samples], nested, None, masks

    def sample(self, prompts: list[list[int]], overrides: Mapping[str, Any]) -> list[Sample]:
        shared, seeds = self._on_policy(replace(self._params, **overrides)), self._next_seeds()
        # Each rollout has a key of its own, whatever its prompt.
        params = [replace(shared, noise_key=seeds.getrandbits(SEED_BITS)) for _ in prompts]
        self.sync_weights()  # a reference pass may have left the adapter off
        if self._server:
            samples = self._server.sample(prompts, params)
            if self.llm.recorded:
                self.llm.recorded.samples += samples
            return samples
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        choices: list[Any] = [output.outputs[0] for output in outputs]
        if any(choice.finish_reason == "error" for choice in choices):
            raise RuntimeError(next(x.stop_reason for x in choices if x.finish_reason == "error"))
        return list(map(Sample.of, params, prompts, choices))

    @contextlib.contextmanager
    def recording(self) -> Iterator[RecordedSamples]:
        """A context that records a `rollout_func`'s samples.

        Its unseeded requests get seeds that follow from the step.
        """
        self.sync_weights()
        self.llm.engine.intake.seeds.restart(self._next_seeds().getrandbits(SEED_BITS))
        self.llm.recorded = RecordedSamples(self._trainer.temperature)
        try:
            yield self.llm.recorded
        finally:
            self.llm.recorded = None

    def _next_seeds(self) -> Random:
        """A generator of seeds that follow from the step, so neither resuming nor evaluating
        changes a run.
        """
        trainer = self._trainer
        moment = (trainer.args.seed, trainer.state.global_step, trainer.model.training)
        self._calls[moment] += 1
        return Random(f"{moment} {self._calls[moment]}")

    def _on_policy(self, params: SamplingParams) -> SamplingParams:
        if params.n != 1 or params.seed is not None or params.noise_key is not None:
            raise ValueError("the trainer sets n, seed and noise_key itself; leave them out")
        if (params.structured_outputs or params.allowed_token_ids) and (params.top_k or 0) <= 0:
            params = replace(params, top_k=KEEPS_ALL)
        require_on_policy(params, self._trainer.temperature)
        return replace(params, logprobs=0)


def _sampling_params(trainer: Any) -> SamplingParams:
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
    if regex := args.vllm_structured_outputs_regex:
        given["structured_outputs"] = StructuredOutputsParams(regex=regex)
    return SamplingParams(**given)
