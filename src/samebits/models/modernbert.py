"""ModernBERT: a pre-norm encoder with RoPE, a gated MLP, and two-way windows in most layers."""

from dataclasses import replace

from ..backends.ops import Ops
from ..backends.specs import Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.classifier import Classifier, read_labels
from ..layers.dense import Dense
from ..layers.kinds import FULL, SLIDING, read_layer_types
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Decoder
from ..layers.prenorm import PreNormLayer
from ..layers.rope import read_ropes
from ..layers.sizes import read_sizes
from ..weights.reader import Weights

DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_attention_heads": 12,
    "num_hidden_layers": 22,
    "max_position_embeddings": 8192,
}


class ModernBert(Decoder):
    causal = False

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.forbid("rope_scaling")
        config.require(is_causal=False)
        self.config = config = config.with_defaults(**DEFAULTS).with_values(
            rms_norm_eps=config.number("norm_eps", 1e-5),
            rope_theta=config.number("global_rope_theta", 160000.0),
        )
        self.sizes = sizes = replace(read_sizes(config), causal=False)
        dims = dict.fromkeys((FULL, SLIDING), sizes.head_dim)
        local_theta = config.number("local_rope_theta", 10000.0)
        self.ropes, self.max_len = read_ropes(config, dims, local_theta, weights.warn)
        period = config.size("global_attn_every_n_layers", 3)
        kinds = read_layer_types(config, lambda index: index % period)

        weights.ignore("head", "decoder")  # from pretraining
        self.embedding = weights.table("model.embeddings.tok_embeddings", sizes.vocab, sizes.hidden)
        self.first_norm = self.read_norm(weights, "model.embeddings.norm")
        self.layers = [
            self.read_layer(weights.under(f"model.layers.{index}"), index, kind)
            for index, kind in enumerate(kinds)
        ]
        self.norm = self.read_norm(weights, "model.final_norm")

    def read_norm(self, weights: Weights, module: str) -> Norm:
        has_bias = self.config.flag("norm_bias")
        return weights.layer_norm(module, self.sizes.hidden, self.sizes.eps, has_bias)

    def read_layer(self, weights: Weights, index: int, kind: str) -> PreNormLayer:
        config, hidden, inner = self.config, self.sizes.hidden, self.sizes.inner
        radius = config.size("local_attention", 128) // 2 if kind == SLIDING else None
        bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
        activation, halves = read_activation(config, "hidden_activation", "gelu"), 2 * inner
        return PreNormLayer(
            before_mixer=self.read_norm(weights, "attn_norm") if index else None,
            mixer=SelfAttention(
                qkv=weights.linear({"attn.Wqkv": 3 * hidden}, hidden, bias=bias),
                spec=attention_spec(self.sizes, self.ropes[kind], window=radius),
                out=weights.linear({"attn.Wo": hidden}, hidden, bias=bias),
            ),
            before_mlp=self.read_norm(weights, "mlp_norm"),
            mlp=Mlp(
                up=weights.linear(
                    {"mlp.Wi": halves}, hidden, bias=mlp_bias, activation=activation, gated=True
                ),
                down=weights.linear({"mlp.Wo": hidden}, inner, bias=mlp_bias),
            ),
        )

    def read_classifier(self, weights: Weights, labels: int, per_token: bool) -> Classifier:
        config, hidden = self.config, self.sizes.hidden
        if (pooling := config.get("classifier_pooling", "cls")) not in ("cls", "mean"):
            config.refuse("classifier_pooling")
        activation = read_activation(config, "classifier_activation", "gelu")
        bias = config.flag("classifier_bias")
        dense = Dense.read(weights, "head.dense", (hidden, hidden), activation, bias)
        return Classifier(
            dense=replace(dense, norm=self.read_norm(weights, "head.norm")),
            out=read_labels(weights, "classifier", labels, hidden),
            rows="all" if per_token else "mean" if pooling == "mean" else "first",
        )

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        return (ops.norm(ops.embed(self.embedding), self.first_norm),)
