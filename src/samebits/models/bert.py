"""BERT, RoBERTa and XLM-R: attention in both directions, and a LayerNorm after each sum."""

from dataclasses import dataclass

from ..backends.ops import BY_POSITION, Ids, Norm, Ops, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.classifier import Classifier, read_labels
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Model, run_last_layers, run_layers
from ..layers.sizes import read_sizes
from ..weights.reader import Weights

DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
}


@dataclass(frozen=True, kw_only=True)
class PostNormLayer:
    attention: SelfAttention
    after_attention: Norm
    mlp: Mlp
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.norm(self.attention(ops, x, residual=x), self.after_attention)
        return ops.norm(self.mlp(ops, x, residual=x), self.after_mlp)


class Bert(Model):
    causal = False
    classifier_modules = ("bert.pooler.dense", "classifier")

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.require(position_embedding_type="absolute")
        config.forbid("is_decoder", "add_cross_attention")
        eps = config.number("layer_norm_eps", 1e-12)
        config = config.with_defaults(**DEFAULTS).with_values(rms_norm_eps=eps)
        self.sizes = sizes = read_sizes(config)
        rows = config.size("max_position_embeddings", 512)
        self.position_ids, self.max_len = self.read_positions(config, rows)
        types = config.size("type_vocab_size", 2)
        self.type_ids = Ids("token_types", types - 1)

        weights.ignore("bert.pooler", "cls", "lm_head")  # heads from pretraining
        tables = weights.under("bert.embeddings")
        self.embedding = tables.table("word_embeddings", sizes.vocab, sizes.hidden)
        self.positions = tables.table("position_embeddings", rows, sizes.hidden)
        self.types = tables.table("token_type_embeddings", types, sizes.hidden)
        self.norm = tables.layer_norm("LayerNorm", sizes.hidden, eps)
        self.layers = [
            self.read_layer(config, weights.under(f"bert.encoder.layer.{index}"))
            for index in range(config.size("num_hidden_layers"))
        ]

    def read_positions(self, config: Settings, rows: int) -> tuple[Ids, int]:
        """The ids that pick a token's position embedding, and the context length that
        they allow.
        """
        return BY_POSITION, rows

    def read_layer(self, config: Settings, weights: Weights) -> PostNormLayer:
        sizes, hidden = self.sizes, self.sizes.hidden
        qkv = {f"attention.self.{name}": hidden for name in ("query", "key", "value")}
        activation = read_activation(config, "hidden_act", "gelu")
        return PostNormLayer(
            attention=SelfAttention(
                qkv=weights.linear(qkv, hidden, bias=True),
                spec=attention_spec(sizes, rope=None, causal=False),
                out=weights.linear({"attention.output.dense": hidden}, hidden, bias=True),
            ),
            after_attention=weights.layer_norm("attention.output.LayerNorm", hidden, sizes.eps),
            mlp=Mlp.read_ungated(weights, "intermediate.dense", "output.dense", sizes, activation),
            after_mlp=weights.layer_norm("output.LayerNorm", hidden, sizes.eps),
        )

    def read_classifier(self, weights: Weights, labels: int, per_token: bool) -> Classifier:
        hidden, (dense, out) = self.sizes.hidden, self.classifier_modules
        if per_token:
            out_matrix = read_labels(weights, "classifier", labels, hidden)
            return Classifier(out=out_matrix, per_token=True)
        return Classifier(
            dense=weights.linear({dense: hidden}, hidden, bias=True),
            out=read_labels(weights, out, labels, hidden),
        )

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        x = ops.embed(self.embedding)
        x = ops.pointwise("add", x, ops.embed(self.types, ids=self.type_ids))
        x = ops.pointwise("add", x, ops.embed(self.positions, ids=self.position_ids))
        return (ops.norm(x, self.norm),)

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (run_layers(ops, self.layers[:-1], state[0]),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (run_last_layers(ops, self.layers[-1:], state[0]),)


class Roberta(Bert):
    classifier_modules = ("classifier.dense", "classifier.out_proj")

    def read_positions(self, config: Settings, rows: int) -> tuple[Ids, int]:
        padding = config.size("pad_token_id", 1, least=0)
        return Ids("unpadded_positions", padding), rows - padding - 1
