"""Reads a trainer's module: its tensors under the engine's names, and PEFT's adapter."""

import numpy as np
import torch

from ..checkpoints.config.settings import Settings
from ..weights.ledger import Ledger, Source, hash_of
from ..weights.lora import FACTOR, Factors, check_settings
from ..weights.pieces import read


def tensors_of(module: torch.nn.Module, ledger: Ledger) -> dict[str, torch.Tensor]:
    """The module's tensors that the engine also has, under the engine's names."""
    tensors: dict[str, torch.Tensor] = {}
    for given, tensor in module.state_dict(keep_vars=True).items():
        if FACTOR.fullmatch(given) or (name := ledger.find(given)) is None:
            continue
        if parts := ledger.joined.get(name):
            tensors |= zip(parts, tensor.chunk(len(parts)), strict=True)
        name = ledger.tied.get(name, name)
        if tensors.setdefault(name, tensor) is not tensor:
            raise ValueError(f"the engine ties {given} to {name}, but the module does not")
    return tensors


def adapter_of(module: torch.nn.Module) -> dict[str, Factors]:
    """The factors that PEFT's own forward pass would add now, by module."""
    for config in getattr(module, "peft_config", {}).values():
        check_settings(Settings(config.to_dict(), file="the PEFT config"))
    factors = {}
    for name, layer in module.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        active = [
            adapter_name for adapter_name in layer.active_adapters if adapter_name in layer.lora_A
        ]
        if len(active) > 1:
            raise ValueError(f"{name} has the active adapters {active}; only one may be active")
        if active and not layer.disable_adapters and not layer.merged:
            down, up = layer.lora_A[active[0]], layer.lora_B[active[0]]
            factors[name] = Factors(down.weight, up.weight, layer.scaling[active[0]])
    return factors


def paddings_of(module: torch.nn.Module) -> dict[int, int | None]:
    """The padding row of each embedding, which lookups do not train, by the id of its weight."""
    embeddings = (layer for layer in module.modules() if isinstance(layer, torch.nn.Embedding))
    return {id(layer.weight): layer.padding_idx for layer in embeddings}


def module_from(ledger: Ledger, place: torch.device) -> torch.nn.Module:
    """Float32 parameters from the checkpoint, under transformers' names. It has no forward pass."""

    def values_of(source: Source) -> torch.Tensor:
        values = np.concatenate(list(read(ledger.tensors, source)))
        if hash_of(values) != ledger.hashes[source.name]:
            raise ValueError("the engine's weights are no longer its checkpoint's; pass a module")
        return torch.from_numpy(values.astype(np.float32)).to(place)

    root, shapes = torch.nn.Module(), {name: kind.shape for name, kind in ledger.kinds.items()}
    for name, sources in ledger.stacks.items():
        assert sources[0].stack
        _add(root, name, torch.cat(list(map(values_of, sources))).view(sources[0].stack.shape))
        for source in sources:
            del shapes[source.name]
    for name, shape in shapes.items():
        _add(root, name, values_of(Source(name=name, shape=shape)))
    return root


def _add(module: torch.nn.Module, name: str, values: torch.Tensor) -> None:
    *path, last = name.split(".")
    for part in path:
        if not hasattr(module, part):
            module.add_module(part, torch.nn.Module())
        module = getattr(module, part)
    module.register_parameter(last, torch.nn.Parameter(values))
