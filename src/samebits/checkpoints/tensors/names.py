"""Checkpoints name the same tensor in several ways. Families know only one of them."""

import re
from collections.abc import Iterator, Set

# Tables and masks that some checkpoints store needlessly.
COMPUTED = ("rotary_emb.inv_freq", "freqs_cis", ".attn.bias", ".attn.masked_bias", "position_ids")
# Where a model's body may lie: alone, or inside a multimodal model of either layout.
BODIES = (
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.text_model.",
    "roberta.",
    "",
)
USUAL_BODIES = {  # by the embedding
    "embed_tokens.weight": "model.",
    "wte.weight": "transformer.",
    "embeddings.word_embeddings.weight": "bert.",
}
HEADS = ("lm_head.", "score.", "classifier.")
RENAMED = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    # Granite's
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.router\.layer\.": ".router.",
}
# What PyTorch, its trainers and PEFT put into the names of the modules that they wrap.
WRAPPERS = r"^(module\.|base_model\.model\.)+|_orig_mod\.|_\w+_wrapped_module\."


def usual_names(stored: Set[str]) -> dict[str, str]:
    found = (
        (body, usual)
        for body in BODIES
        for embedding, usual in USUAL_BODIES.items()
        if body + embedding in stored
    )
    body, usual = next(found, ("", ""))

    def rename(name: str) -> str:
        name = _renamed(name)
        if name.startswith(body) and not name.startswith(HEADS):
            return usual + name.removeprefix(body)
        return name

    return {name: rename(name) for name in stored}


def spellings(name: str) -> Iterator[str]:
    """What one name may mean. Without the others, the place of its model's body is not known."""
    name = _renamed(re.sub(WRAPPERS, "", name))
    for own in dict.fromkeys((name, name.replace(".base_layer.", "."))):
        yield own
        for body in filter(own.startswith, BODIES):
            yield from (usual + own.removeprefix(body) for usual in USUAL_BODIES.values())


def _renamed(name: str) -> str:
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
