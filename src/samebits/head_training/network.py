"""An EAGLE-3 head in PyTorch, with the names and the config that engines read."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..models.eagle3 import TAPS

HEAD_DIM, ROPE_THETA, EPS = 64, 100_000.0, 1e-6


def head_config(
    width: int, vocab: int, draft_vocab: int, layers: tuple[int, ...]
) -> dict[str, Any]:
    heads = math.ceil(width / HEAD_DIM)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": next(x for x in range(1, heads + 1) if heads in range(x, 5 * x, x)),
        "head_dim": HEAD_DIM,
        "rope_theta": ROPE_THETA,
        "rms_norm_eps": EPS,
        "vocab_size": vocab,
        "draft_vocab_size": draft_vocab,
        "tie_word_embeddings": False,
        "fc_norm": True,
        "eagle_config": {TAPS: list(layers)},
    }


class Network(nn.Module):
    """The trained part of the head. Its embedding and its `lm_head` are rows of the target's."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        q, kv = (HEAD_DIM * config[f"num_{x}_heads"] for x in ("attention", "key_value"))
        taps = len(config["eagle_config"][TAPS])
        self.fc_norm = nn.ModuleList(nn.RMSNorm(width, EPS) for _ in range(taps))
        self.fc = nn.Linear(taps * width, width, bias=False)
        attention = _linears(q=(2 * width, q), k=(2 * width, kv), v=(2 * width, kv), o=(q, width))
        mlp = _linears(gate=(width, inner), up=(width, inner), down=(inner, width))
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.midlayer: Any = nn.ModuleDict(
            {"self_attn": attention, "mlp": mlp} | {name: nn.RMSNorm(width, EPS) for name in norms}
        )
        self.norm = nn.RMSNorm(width, EPS)

    @torch.no_grad()
    def fit_scales(self, tapped: Tensor, hidden: Tensor) -> None:
        """Start the norms at the target's scales, since a few of its channels dwarf the others."""
        for norm, rows in zip(self.fc_norm, tapped.chunk(len(self.fc_norm), -1), strict=True):
            norm.get_parameter("weight").div_(norm(rows).square().mean(0).sqrt() + 1e-3)
        self.norm.weight.copy_(hidden.std(0, correction=0) + 1e-3)

    def forward(self, embedded: Tensor, tapped: Tensor, depth: int) -> Iterator[Tensor]:
        """The hidden rows that each position would have as a first draft, as a second, and so on.

        A later draft starts from the head's own state, and attends to the drafts before it. Inputs
        are [sequence, position, width].
        """
        layer, (attention, mlp) = self.midlayer, (self.midlayer.self_attn, self.midlayer.mlp)
        parts = zip(self.fc_norm, tapped.chunk(len(self.fc_norm), -1), strict=True)
        state = self.fc(torch.cat([norm(rows) for norm, rows in parts], -1)).float()
        embedded, keys, values = layer.input_layernorm(embedded), [], []
        positions = torch.arange(state.shape[1], device=state.device)
        behind = positions[:, None] - positions
        for nth in range(depth):
            previous = functional.pad(state[:, :-1], (0, 0, 1, 0))
            both = torch.cat([embedded, layer.hidden_norm(previous)], -1)
            q, k, v = (
                attention[f"{x}_proj"](both).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
                for x in "qkv"
            )
            keys.append(_turned(k, positions))
            values.append(v)
            known = behind >= positions[:, None].clamp(max=nth)
            seen = torch.cat([known, *(behind == x for x in reversed(range(nth)))], 1)
            mixed = functional.scaled_dot_product_attention(
                _turned(q, positions),
                torch.cat(keys, 2),
                torch.cat(values, 2),
                seen,
                enable_gqa=True,
            )
            state = previous + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            normed = layer.post_attention_layernorm(state)
            state = state + mlp.down_proj(
                functional.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed)
            )
            yield self.norm(state)


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({f"{name}_proj": nn.Linear(*x, bias=False) for name, x in sizes.items()})


def _turned(x: Tensor, positions: Tensor) -> Tensor:
    powers = torch.arange(0, HEAD_DIM, 2, device=x.device) / HEAD_DIM
    angles = positions[:, None] / ROPE_THETA**powers
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
