"""BERT and its relatives: attention in both directions, and a LayerNorm after each sum."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..backends.ops import Ops
from ..backends.specs import BY_POSITION, DistanceBias, Ids, Matrix, Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.classifier import Classifier, read_labels
from ..layers.dense import Dense
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Model, run_layers
from ..layers.sizes import read_sizes
from ..weights.reader import Weights

DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
}


class Names(NamedTuple):
    """Where a family keeps its modules. Those of a layer are relative to that layer."""

    layers: str = "bert.encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    after_attention: str = "attention.output.LayerNorm"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    after_mlp: str = "output.LayerNorm"
    classifier: tuple[str, str] = ("bert.pooler.dense", "classifier")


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
    names = Names()
    has_token_types = True
    classifier_activation: Literal["tanh", "relu"] = "tanh"

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.require(position_embedding_type="absolute")
        config.forbid("is_decoder", "add_cross_attention")
        eps = config.number("layer_norm_eps", 1e-12)
        config = config.with_defaults(**DEFAULTS).with_values(rms_norm_eps=eps)
        self.sizes = sizes = replace(read_sizes(config), causal=False)
        rows = config.size("max_position_embeddings", 512)
        self.position_ids, self.max_len = self.read_positions(config, rows)

        weights.ignore("bert.pooler", "cls", "lm_head")  # heads from pretraining
        tables = weights.under("bert.embeddings")
        self.embedding = tables.table("word_embeddings", sizes.vocab, sizes.hidden)
        self.positions = tables.table("position_embeddings", rows, sizes.hidden)
        self.types: Matrix | None = None
        if self.has_token_types:
            types = config.size("type_vocab_size", 2)
            self.types = tables.table("token_type_embeddings", types, sizes.hidden)
        self.norm = tables.layer_norm("LayerNorm", sizes.hidden, eps)
        self.distance_bias = self.read_distance_bias(config, weights)
        self.layers = [
            self.read_layer(config, weights.under(f"{self.names.layers}.{index}"))
            for index in range(config.size("num_hidden_layers"))
        ]

    def read_positions(self, config: Settings, rows: int) -> tuple[Ids, int]:
        """The ids that pick a token's position embedding, and the context length that
        they allow.
        """
        return BY_POSITION, rows

    def read_distance_bias(self, config: Settings, weights: Weights) -> DistanceBias | None:
        return None

    def read_layer(self, config: Settings, weights: Weights) -> PostNormLayer:
        sizes, hidden, names = self.sizes, self.sizes.hidden, self.names
        activation = read_activation(config, "hidden_act", "gelu")
        return PostNormLayer(
            attention=SelfAttention(
                qkv=weights.linear(dict.fromkeys(names.qkv, hidden), hidden, bias=True),
                spec=attention_spec(sizes, rope=None, distance_bias=self.distance_bias),
                out=weights.linear({names.out: hidden}, hidden, bias=True),
            ),
            after_attention=weights.layer_norm(names.after_attention, hidden, sizes.eps),
            mlp=Mlp.read_ungated(weights, *names.mlp, sizes, activation),
            after_mlp=weights.layer_norm(names.after_mlp, hidden, sizes.eps),
        )

    def read_classifier(self, weights: Weights, labels: int, per_token: bool) -> Classifier:
        hidden, (dense, out) = self.sizes.hidden, self.names.classifier
        if per_token:
            return Classifier(out=read_labels(weights, "classifier", labels, hidden), rows="all")
        return Classifier(
            dense=Dense.read(weights, dense, (hidden, hidden), self.classifier_activation),
            out=read_labels(weights, out, labels, hidden),
        )

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        x = ops.embed(self.embedding)
        if self.types:
            ids = Ids("token_types", self.types.spec.outputs - 1)
            x = ops.pointwise("add", x, ops.embed(self.types, ids=ids))
        x = ops.pointwise("add", x, ops.embed(self.positions, ids=self.position_ids))
        return (ops.norm(x, self.norm),)

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (run_layers(ops, self.layers[:-1], state[0]),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (run_layers(ops, self.layers[-1:], state[0]),)


class Roberta(Bert):
    names = Names(classifier=("classifier.dense", "classifier.out_proj"))

    def read_positions(self, config: Settings, rows: int) -> tuple[Ids, int]:
        padding = config.size("pad_token_id", 1, least=0)
        return Ids("unpadded_positions", padding), rows - padding - 1


class MpNet(Roberta):
    """MPNet. All layers add one bias to their scores, by a bucket of the distance."""

    names = Roberta.names._replace(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        after_attention="attention.LayerNorm",
    )
    has_token_types = False
    # The least distance of each bucket. Later keys have 16 buckets of their own.
    bucket_starts = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)

    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(vocab_size=30527).with_values(pad_token_id=1)
        super().__init__(config, weights)

    def read_distance_bias(self, config: Settings, weights: Weights) -> DistanceBias:
        count, reach = config.size("relative_attention_num_buckets", 32, least=32), self.max_len
        name = "bert.encoder.relative_attention_bias.weight"
        table = weights.floats(name, count, self.sizes.heads)
        buckets = [
            bisect_right(self.bucket_starts, abs(distance)) - 1 + 16 * (distance > 0)
            for distance in range(-reach, reach + 1)
        ]
        return DistanceBias(weights.vector(table[buckets].T.reshape(-1)), reach)


class DistilBert(Bert):
    names = Names(
        layers="bert.transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        after_attention="sa_layer_norm",
        mlp=("ffn.lin1", "ffn.lin2"),
        after_mlp="output_layer_norm",
        classifier=("pre_classifier", "classifier"),
    )
    has_token_types = False
    classifier_activation = "relu"

    def __init__(self, config: Settings, weights: Weights) -> None:
        weights.ignore("pre_classifier", "vocab_transform", "vocab_layer_norm", "vocab_projector")
        usual = config.with_values(
            hidden_size=config.size("dim", 768),
            intermediate_size=config.size("hidden_dim", 3072),
            num_attention_heads=config.size("n_heads", 12),
            num_hidden_layers=config.size("n_layers", 6),
            hidden_act=config.get("activation", "gelu"),
            layer_norm_eps=1e-12,
        )
        super().__init__(usual, weights)
