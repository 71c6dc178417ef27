"""Trainers' modules, adapters and rollouts."""

import json
import shutil

import numpy as np
import torch
from safetensors.numpy import save_file

from samebits import LoRARequest, SamplingParams

from .checkpoints import edit_tensors, read_tensors
from .driving import chosen_logprobs, random_tokens

PROMPTS = [random_tokens(5, seed=1), random_tokens(9), random_tokens(70)]  # two begin alike


def nudge(model, seed=0, only=""):
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if only in name and "ngram_embedding" not in name:  # that table cannot be updated
            parameter.data += 0.02 * torch.randn(parameter.shape, generator=random)
    return model


def with_lora(model, seed=0, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    usual = {"r": 5, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(**usual | settings))


def write_adapter(folder, model, seed=0, rank=3, modules=("_proj", "Wqkv", "mlp.fc"), **settings):
    """Write an adapter as PEFT would save it, for any family, without importing PEFT."""
    random, tensors = np.random.default_rng(seed), {}
    for name, weight in sorted(read_tensors(model).items()):
        module = name.removesuffix(".weight")
        if module.endswith(modules) and weight.ndim == 2 and "experts" not in name:
            shapes = {"A": (rank, weight.shape[1]), "B": (len(weight), rank)}
            for half, shape in shapes.items():
                values = random.normal(0, 0.1, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{half}.weight"] = values
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    config |= {"base_model_name_or_path": str(model)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("adapter", 1, folder)


def write_trained(folder, model):
    """A copy of a model in which every tensor is a little different."""
    if not folder.exists():
        shutil.copytree(model, folder, copy_function=shutil.copyfile)
        changed = {name: (x * 0.875).astype(x.dtype) for name, x in read_tensors(model).items()}
        edit_tensors(folder, changed)
    return folder


class Rollouts:
    def __init__(self, llm, prompts=PROMPTS, **options):
        usual = {"temperature": 0.7, "max_tokens": 12, "seed": 0, "ignore_eos": True, "logprobs": 0}
        self.params = SamplingParams(**usual | options)
        outputs = llm.generate(prompts, self.params, use_tqdm=False)
        self.choices = [output.outputs[0] for output in outputs]
        self.sequences = [x.prompt_token_ids + x.outputs[0].token_ids for x in outputs]
        self.logprobs = [chosen_logprobs(x.logprobs, x.token_ids) for x in self.choices]

    def scored_by(self, policy):
        return policy.logprobs(
            self.sequences,
            self.params.temperature,
            completion_lengths=[len(choice.token_ids) for choice in self.choices],
            sampling_masks=[choice.sampling_mask for choice in self.choices],
            exit_loops=[choice.exit_loops for choice in self.choices],
        )


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def assert_close(found, expected):
    """A gradient that is nought but for rounding, as a key's bias has, is held to the others."""
    assert found.keys() == expected.keys() and expected
    floor = 1e-4 * max(x.norm() for x in expected.values())
    for name, theirs in expected.items():
        assert (found[name] - theirs).norm() <= 1e-3 * max(theirs.norm(), floor), name
