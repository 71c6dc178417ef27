"""Maps the many names that checkpoints give a tensor to the one name that families use."""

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
    "mpnet.",
    "distilbert.",
    "",
)
USUAL_BODIES = {  # keyed by the embedding's name
    "embed_tokens.weight": "model.",
    "embeddings.tok_embeddings.weight": "model.",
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
    """The usual names that a tensor's name may stand for.

    One name alone does not show where the model's body lies.
    """
    name = _renamed(re.sub(WRAPPERS, "", name))
    for variant in dict.fromkeys((name, name.replace(".base_layer.", "."))):
        yield variant
        for body in filter(variant.startswith, BODIES):
            yield from (usual + variant.removeprefix(body) for usual in USUAL_BODIES.values())


def _renamed(name: str) -> str:
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
