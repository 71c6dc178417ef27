"""What the trainers share: TRL's own loop, with the engine's rollouts and the policy's logprobs."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import trl

from ..torch import Policy
from ..torch.scores import Targets
from .remote import RemoteSampler
from .rollouts import IMAGES, Rollouts, engine_of

SUPPORTED = "1.20."  # the trainers build on methods that TRL does not promise to keep
# A checkpoint within a generation cycle holds the rollouts that later steps still train on.
SAVED_ROLLOUTS, SAVED_ROLLOUTS_VERSION = "samebits_rollouts.pt", 1
GAP = "sampling/sampling_logp_difference/max"


# A base of unknown type, since most attributes come from the next base of each subclass.
Base: Any = object


class OnSamebits(Base):
    """A base to put before one of TRL's trainers.

    It takes TRL's arguments, `engine_options` for its `llm`, and `api_key` for a server. TRL sees
    an engine in its own process, as with `use_vllm`.
    """

    def __init__(
        self,
        *given: Any,
        engine_options: Mapping[str, Any] | None = None,
        api_key: str | None = None,
        **keywords: Any,
    ) -> None:
        if not trl.__version__.startswith(SUPPORTED):
            raise ImportError(f"samebits supports trl {SUPPORTED}x, and this is {trl.__version__}")
        bound, server = inspect.signature(super().__init__).bind(*given, **keywords), None
        if args := bound.arguments.get("args"):
            if args.use_vllm and args.vllm_mode == "server":
                server = RemoteSampler(args, api_key)
            bound.arguments["args"] = args = copy.copy(args)
            args.use_vllm = False
        super().__init__(*bound.args, **bound.kwargs)
        if self.accelerator.num_processes > 1:
            raise ValueError("samebits trains in one process, which uses all the cores")
        if getattr(self, "aux_loss_enabled", False):
            raise ValueError("samebits has no router loss; set router_aux_loss_coef=0")
        self._engine_options = engine_options or {}
        self._frozen: dict[torch.nn.Module, Policy] = {}
        self.vllm_generation = Rollouts(self, self._engine_options, server)
        self.callback_handler.callbacks.insert(0, _Synchronise(self.vllm_generation))
        self.llm, self.policy = self.vllm_generation.llm, self.vllm_generation.policy
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1

    def _frozen_policy(self, model: torch.nn.Module) -> Policy:
        """A policy for a reference model or a teacher, on an engine of its own."""
        if model not in self._frozen:
            unwrapped = self.accelerator.unwrap_model(model)
            options = {**self._engine_options, "record": None, "kv_cache_dir": None}
            options["trace_file"] = None
            self._frozen[model] = Policy(engine_of(unwrapped, self, options), unwrapped)
        return self._frozen[model]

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
        if others.get("pixel_values") is not None:
            raise ValueError(IMAGES)
        policy = self._frozen_policy(model) if model is self.ref_model else self.policy
        sequences, is_scored = unpadded(input_ids, attention_mask, logits_to_keep)
        lengths = is_scored.sum(1).tolist()
        masks: list[Any] = [None] * len(sequences)
        if (padded := others.get("sampling_mask")) is not None:
            pairs = zip(padded, lengths, strict=True)
            masks = [[ids[ids >= 0] for ids in row_masks[:length]] for row_masks, length in pairs]
        scores, size = [], batch_size or len(sequences)
        for chunk in (slice(start, start + size) for start in range(0, len(sequences), size)):
            arguments = (sequences[chunk], self.temperature, lengths[chunk], masks[chunk])
            scores += policy._scores(*arguments, columns=[Targets.entropies] * compute_entropy)
        table = as_table(scores, is_scored)
        return table[..., 0], table[..., 1] if compute_entropy else None, None

    def _log_gap(self, sampled: list[list[float]], trained: list[torch.Tensor]) -> None:
        """Log the largest difference between the rollouts' logprobs and the trainer's."""
        pairs = (zip(a, b.tolist(), strict=False) for a, b in zip(sampled, trained, strict=True))
        gap = max((abs(a - b) for each in pairs for a, b in each), default=0.0)
        self._metrics["train" if self.model.training else "eval"][GAP].append(gap)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        cycle = getattr(self.args, "steps_per_generation", 1) * getattr(self, "num_iterations", 1)
        if self._step % cycle:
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
            self._step: int = saved["step"]
            self._buffered_inputs: Any = saved["batches"]


def unpadded(
    input_ids: torch.Tensor, attention_mask: torch.Tensor, logits_to_keep: int
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Each row's tokens, and which of the last `logits_to_keep` columns hold one."""
    is_token = attention_mask.bool()
    sequences = [ids[present] for ids, present in zip(input_ids, is_token, strict=True)]
    return sequences, is_token[:, -logits_to_keep:]


def as_table(scores: list[torch.Tensor], is_scored: torch.Tensor) -> torch.Tensor:
    """Each sequence's scores in TRL's padded layout: [sequence, position, column]."""
    # A batch whose completions are all masked must still have a backward pass.
    joined = torch.cat(scores).to(is_scored.device)
    table = joined.new_zeros(*is_scored.shape, joined.shape[1], requires_grad=True)
    return table.index_put((is_scored,), joined)


class _Synchronise(transformers.TrainerCallback):
    """Gives the engine the model's weights whenever they may have changed. It is the first
    callback, so that the user's callbacks and later code find the current model in `trainer.llm`.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._rollouts.sync_weights()

    on_optimizer_step = on_evaluate = on_train_end = on_train_begin
