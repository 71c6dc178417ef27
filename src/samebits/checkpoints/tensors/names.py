"""Maps the many names that checkpoints give a tensor to the one name that families use."""

import re
from collections.abc import Iterator, Set

# Tables and masks that some checkpoints store needlessly.
COMPUTED = ("rotary_emb.inv_freq", "freqs_cis", ".attn.bias", ".attn.masked_bias", "position_ids")
# Tables of integers that a family reads, and that no training changes.
INTEGER_TABLES = (
    ".tid2eid",
    ".layer_multipliers",
    ".ngram_heads_vocab_sizes",
    ".ngram_heads_offsets",
)
# Where a model's body may lie: alone, or inside a multimodal model of either layout.
BODIES = (
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.text_model.",
    "model.llm.",
    "backbone.",
    "roberta.",
    "mpnet.",
    "distilbert.",
    "",
)
USUAL_BODIES = {  # keyed by the embedding's name
    "embed_tokens.weight": "model.",
    "embeddings.tok_embeddings.weight": "model.",
    "embeddings.weight": "model.",
    "embed.weight": "model.",
    "wte.weight": "transformer.",
    "embeddings.word_embeddings.weight": "bert.",
}
HEADS = ("lm_head.", "score.", "classifier.")
RENAMED = {
    r"^(language_model\.lm_head|(model\.llm\.|model\.)?unembed|head(?=\.weight))\.": "lm_head.",
    r"(^|\.)(embed|embeddings)\.weight$": r"\1embed_tokens.weight",
    r"^(model\.)?vision_tower\.(vision_model\.)?": "model.vision_tower.",
    r"^multi_modal_projector\.": "model.multi_modal_projector.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    # DeepSeek 4's, as transformers saves them
    r"\.hc_head\.hc_": ".hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    # Granite's
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.router\.layer\.": ".router.",
}
# transformers' names in memory, where they differ from the stored ones. Each dict is a family's.
IN_MEMORY = [
    {r"self_attn\.gate_proj": "self_attn.g_proj"},  # Dory's
    {r"\.forget_gate\.": ".", r"\.(attn|ffn)_hc\.": r".hc_\1_"},  # Kimi's and GLM 5's
    {  # DeepSeek 4's
        r"\.(attn|ffn)_hc\.": r".hc_\1_",
        r"\.compressor\.indexer\.(scorer\.|(?=q_b_proj))": ".indexer.",
        r"\.compressor\.indexer\.": ".indexer.compressor.",
        r"\.compressor\.kv_norm": ".compressor.norm",
        r"\.compressor\.gate_proj": ".compressor.wgate",
        r"\.(q_a|q_b|kv|o_a|o_b)_proj": r".w\1",
        r"\.self_attn\.": ".attn.",
        r"\.mlp\.": ".ffn.",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "q_a_norm": "q_norm",
        "sinks": "attn_sink",
        "position_bias": "ape",
        "e_score_correction_bias": "bias",
    },
]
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
        name = _renamed(name, RENAMED)
        if name.startswith(body) and not name.startswith(HEADS):
            return usual + name.removeprefix(body)
        return name

    return {name: rename(name) for name in stored}


def spellings(name: str) -> Iterator[str]:
    """The usual names that a tensor's name may stand for.

    One name alone does not show where the model's body lies.
    """
    name = _renamed(re.sub(WRAPPERS, "", name), RENAMED)
    bare = name.replace(".base_layer.", ".")
    for variant in dict.fromkeys((name, bare, *(_renamed(bare, x) for x in IN_MEMORY))):
        yield variant
        for body in filter(variant.startswith, BODIES):
            yield from (usual + variant.removeprefix(body) for usual in USUAL_BODIES.values())


def _renamed(name: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name
