"""EAGLE-3: a draft head in a checkpoint of its own, which reads several of its target's layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Array, Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec, read_head_norms
from ..layers.draft_head import DraftHead
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Decoder, run_layers
from ..layers.prenorm import PreNormLayer
from ..layers.rope import read_rope
from ..layers.sizes import read_sizes
from ..layers.taps import Taps
from ..weights.reader import Weights

TAPS = "eagle_aux_hidden_state_layer_ids"


def is_eagle3(config: dict[str, Any]) -> bool:
    named = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    return "eagle3" in named.lower() or "draft_vocab_size" in config


@dataclass(frozen=True, kw_only=True)
class FirstLayer:
    """A layer whose attention reads the embedding beside the previous state."""

    usual: PreNormLayer  # its first norm is the embedding's
    state_norm: Norm
    adds_to_normed: bool

    def __call__(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        usual, normed = self.usual, ops.norm(previous, self.state_norm)
        assert usual.before_mixer
        both = ops.join(ops.norm(embedded, usual.before_mixer), normed)
        x = usual.mixer(ops, both, residual=normed if self.adds_to_normed else previous)
        return usual.mlp(ops, ops.norm(x, usual.before_mlp), residual=x)


class Eagle3(DraftHead):
    def __init__(self, config: Settings, weights: Weights, target: Decoder) -> None:
        config, table = _flattened(config), target.embedding.spec
        self.sizes = sizes = read_sizes(config.with_defaults(vocab_size=table.outputs))
        self.width, vocab = sizes.hidden, config.size("draft_vocab_size", sizes.vocab)
        self.own_unembedding = weights.table("lm_head", vocab, sizes.hidden, is_head=True)
        self.logit_scale = config.number("logit_scale", 1.0)
        if weights.has("model.norm.weight"):
            weights = weights.under("model")
        weights.ledger.ignored += ["t2d", "model.t2d"]  # the inverse of d2t
        self.tokens = _read_tokens(weights, vocab, table.outputs)
        width = config.size("target_hidden_size", sizes.hidden)
        has_embedding = weights.has("embed_tokens.weight") or sizes.hidden != width
        if width != table.inputs or (has_embedding and sizes.vocab < table.outputs):
            raise ValueError(
                f"the head is for a model of width {width} with {sizes.vocab} tokens, but the "
                f"target has width {table.inputs} and {table.outputs} tokens"
            )
        if has_embedding:
            self.own_embedding = weights.table("embed_tokens", sizes.vocab, sizes.hidden)
        self.read_input(config, weights, target)
        self.rope, _ = read_rope(config, sizes.head_dim, weights.warn, may_be_partial=True)
        first = weights.under(
            "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        )
        self.first = FirstLayer(
            usual=self.read_layer(config, first, 2 * sizes.hidden),
            state_norm=first.norm("hidden_norm", sizes.hidden, sizes.eps),
            adds_to_normed=config.flag("norm_before_residual"),
        )
        self.later = [
            self.read_layer(config, weights.under(f"layers.{index}"), sizes.hidden)
            for index in range(1, config.size("num_hidden_layers", 1))
        ]
        self.norm = weights.norm("norm", sizes.hidden, sizes.eps)
        self.has_normed_state = config.flag("norm_output")

    def read_input(self, config: Settings, weights: Weights, target: Decoder) -> None:
        """Read the taps, and what turns a tapped row into a state."""
        width, count, eps = target.embedding.spec.inputs, len(target.layers), self.sizes.eps
        self.input_norms: list[Norm] = []
        if not config.flag("use_aux_hidden_state", True):
            self.taps, self.tapped_width, self.fc = Taps(last="hidden"), width, None
            return weights.ignore("fc")
        layers = sorted(config.sizes(TAPS) or (2, count // 2, count - 3))
        if layers[0] < 0 or layers[-1] >= count:
            raise ValueError(f"the head reads the layers {layers}, but the target has {count}")
        self.taps, self.tapped_width = Taps(tuple(layers)), len(layers) * width
        if config.flag("norm_before_fc"):
            self.input_norms.append(weights.norm("input_norm", self.tapped_width, eps))
        else:
            weights.ignore("input_norm")
        if config.flag("fc_norm"):
            each = [weights.floats(f"fc_norm.{nth}.weight", width) for nth in range(len(layers))]
            scales = weights.vector(weights.join(each))
            self.input_norms.append(
                Norm(weight=scales, width=self.tapped_width, eps=eps, groups=len(layers))
            )
        self.fc = weights.linear({"fc": self.width}, self.tapped_width)

    def read_layer(self, config: Settings, weights: Weights, inputs: int) -> PreNormLayer:
        sizes, own, bias = self.sizes, weights.under("self_attn"), config.flag("attention_bias")
        norms = read_head_norms(own, sizes) if own.has("q_norm.weight") else {}
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        activation = read_activation(config, "hidden_act", "silu")
        return PreNormLayer(
            before_mixer=weights.norm("input_layernorm", sizes.hidden, sizes.eps),
            mixer=SelfAttention(
                qkv=own.linear({"q_proj": q, "k_proj": kv, "v_proj": kv}, inputs, bias=bias),
                spec=attention_spec(sizes, self.rope, **norms),
                out=own.linear({"o_proj": sizes.hidden}, q, bias=own.has("o_proj.bias")),
            ),
            before_mlp=weights.norm("post_attention_layernorm", sizes.hidden, sizes.eps),
            mlp=Mlp.read(weights.under("mlp"), sizes, activation, bias=config.flag("mlp_bias")),
        )

    def state_of(self, ops: Ops, tapped: Tensor) -> tuple[Tensor]:
        for norm in self.input_norms:
            tapped = ops.norm(tapped, norm)
        return (ops.linear(tapped, self.fc) if self.fc else tapped,)

    def advance(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        x = run_layers(ops, self.later, self.first(ops, embedded, previous))
        return ops.norm(x, self.norm) if self.has_normed_state else x

    def finish(self, ops: Ops, state: Tensor) -> Tensor:
        x = state if self.has_normed_state else ops.norm(state, self.norm)
        return x if self.logit_scale == 1 else ops.pointwise("scale", x, constant=self.logit_scale)


def _flattened(config: Settings) -> Settings:
    """The settings of either layout. The speculators library nests those of the layer."""
    if layer := config.section("transformer_layer_config").values:
        config = config.with_defaults(norm_before_residual=True).with_defaults(**layer)
    return config.with_values(**config.section("eagle_config").values)


def _read_tokens(weights: Weights, count: int, vocab: int) -> Array | None:
    """The target's token for each of the head's logits. `d2t` holds offsets."""
    tokens = np.arange(count) + weights.integers("d2t", np.zeros(count, np.int64))
    if tokens.min() < 0 or tokens.max() >= vocab:
        raise ValueError(f"the head drafts tokens that are not among the target's {vocab}")
    return None if np.array_equal(tokens, np.arange(vocab)) else tokens
