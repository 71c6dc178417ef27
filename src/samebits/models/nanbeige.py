"""Nanbeige: the standard decoder's layers and final norm, run a fixed number of times."""

from ..checkpoints.config.settings import Settings
from ..layers.decoder import StandardDecoder
from ..layers.model import LoopedDecoder
from ..weights.reader import Weights

# Research options that the released checkpoint leaves off.
UNIMPLEMENTED = """
    attention_bias mlp_bias qk_layernorm rope_scaling enable_double_loop_split loop_middle_layers
    loop_share_kv enable_hyper_connection enable_mhc enable_h_res_identity enable_depth_attention
    emb_neighbor_num emb_split_num ngram_vocab_size_ratio insert_ngram_layer_idx
    ngram_insert_all_layers loop_loss_weights skip_loop_final_norm
"""


class Nanbeige(LoopedDecoder, StandardDecoder):
    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.forbid(*UNIMPLEMENTED.split())
        config.require(pretraining_tp=1)
        config.section("rope_parameters").require(rope_type="default", type="default")
        self.default_loops = config.size("num_loops", 1)
