"""The sizes of a transformer."""

from dataclasses import dataclass

from ..checkpoints.config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Sizes:
    vocab: int
    hidden: int
    inner: int  # the MLP's width
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    causal: bool = True  # if false, attention goes both ways

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"num_key_value_heads ({self.kv_heads}) in config.json must divide the number of "
                f"attention heads ({self.heads})"
            )


def read_sizes(config: Settings) -> Sizes:
    """Read the sizes from transformers' usual config keys."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    return Sizes(
        vocab=config.size("vocab_size"),
        hidden=hidden,
        inner=config.size("intermediate_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=config.size("head_dim", hidden // heads),
        eps=config.number("rms_norm_eps", 1e-6),
    )
