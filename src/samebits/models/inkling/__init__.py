"""Inkling 2 Loop. Its middle layers run several times, and each pass sends the next messages."""

import numpy as np

from ...backends.ops import Ops
from ...backends.specs import Tensor
from ...checkpoints.config.settings import Settings
from ...layers.model import Model, run_layers
from ...weights.reader import Weights
from .layer import Context, InklingLayer, Messages, State

DEFAULTS = {
    "vocab_size": 201024,
    "hidden_size": 2304,
    "num_hidden_layers": 24,
    "max_position_embeddings": 1048576,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1152,
    "routed_scaling_factor": 8.0,
    "unpadded_vocab_size": 200058,
    "loop_layer_index_start": 6,
    "loop_layer_index_end": 18,
    "loop_num_passes": 3,
    "loop_gate_rank": 64,
}
ALIASES = {
    "max_position_embeddings": "model_max_length",
    "moe_intermediate_size": "intermediate_size",
    "routed_scaling_factor": "route_scale",
    "conv_kernel_size": "sconv_kernel_size",
    "sliding_window_size": "sliding_window",
}
LOOP_KEYS = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
}
PADDING_LOGIT = -30000.0  # for the rows that only pad the head


class Inkling2Loop(Model):
    """Inkling-2-Mini, in which a loop is one pass over the core layers.

    The first pass has no messages, so their gates get an input of 0 there.
    """

    looped = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        loop = config.section("loop_config").values
        config = config.with_aliases(**ALIASES).with_defaults(**DEFAULTS)
        config = config.with_values(
            **{LOOP_KEYS[key]: loop[key] for key in loop.keys() & LOOP_KEYS}
        )
        config.require(hidden_act="silu", scoring_func="sigmoid", is_causal=True)
        config.require(use_value_norm_no_gamma=True, attn_res_normalize_values=True)
        config.forbid("n_shared_experts", "dense_mlp_idx", "tie_word_embeddings")
        config.forbid("q_bias", "o_bias")
        self.context = context = Context.read(config, weights)
        count, vocab = config.size("num_hidden_layers"), config.size("vocab_size")
        first, last = config.size("loop_layer_index_start"), config.size("loop_layer_index_end")
        if first % context.block or last % context.block or not first < last <= count:
            config.refuse("loop_layer_index_end", "; the loop must be whole blocks of layers")
        self.default_loops = config.size("loop_num_passes")
        self.max_len = config.size("max_position_embeddings")
        self.logit_cap = config.number("final_logit_softcapping", 30.0)
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens", "lm_head", vocab, context.hidden, tied=False
        )
        is_padding = np.arange(vocab) >= config.size("unpadded_vocab_size", vocab)
        self.logit_shifts = weights.vector(is_padding * PADDING_LOGIT)

        weights = weights.under("model")
        self.embedding_norm = weights.norm("embed_norm", context.hidden, context.eps)
        layers = [
            InklingLayer.read(config, weights, context, index, looped=range(first, last))
            for index in range(count)
        ]
        self.stages = layers[:first], layers[first:last], layers[last:]
        self.earlier_blocks = first // context.block
        self.looped_blocks = (last - first) // context.block
        self.last_query = context.query(
            weights, weights.floats("attn_res.output_query", context.hidden)
        )
        self.norm = weights.norm("norm", context.hidden, context.eps)

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        """The state: a pass's output, its normed blocks, whether it ran, and the loop's input."""
        embedded = ops.norm(ops.embed(self.embedding), self.embedding_norm)
        x, blocks = run_layers(ops, self.stages[0], State(embedded, None))
        has_run = ops.pointwise("scale", ops.columns(x, 0, 1), constant=0.0)
        return x, ops.join(*[x] * self.looped_blocks), has_run, x, blocks

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor, ...]:
        _, sources, has_run, start, blocks = state
        messages = Messages(sources, self.looped_blocks, has_run)
        layers = [layer.with_messages(messages) for layer in self.stages[1]]
        x, blocks = run_layers(ops, layers, State(start, blocks))
        stack, hidden = self.context.stack(ops, blocks, x), self.context.hidden
        first = self.earlier_blocks + 1  # the block before it is the loop's input
        sources = ops.columns(stack, first * hidden, (first + self.looped_blocks) * hidden)
        return x, sources, ops.pointwise("shift", ops.pointwise("scale", has_run, constant=0.0))

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        (x, sources, _, start, blocks), context = state, self.context
        blocks, closed = context.stack(ops, blocks, start), self.looped_blocks - 1
        if closed:
            blocks = ops.join(blocks, ops.columns(sources, 0, closed * context.hidden))
        x, blocks = run_layers(ops, self.stages[2], State(x, blocks))
        count = context.blocks_before(sum(map(len, self.stages))) + 1
        mixed = context.mix(ops, context.stack(ops, blocks, x), count, self.last_query)
        return (ops.norm(mixed, self.norm),)

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        [logits] = super().head(ops, x)
        return (ops.pointwise("shift_columns", logits, constant=self.logit_shifts),)
