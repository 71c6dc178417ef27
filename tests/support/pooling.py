"""Tiny encoders and classifiers that transformers writes, and the released ones."""

import json

from .checkpoints import edit_json
from .families import CONFIGS, save_randomised

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

SIZES = {"vocab_size": 301, "hidden_size": 100, "intermediate_size": 77, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 300, "layer_norm_eps": 1e-3}
ENCODERS = {
    "bert": SIZES | {"model_type": "bert"},
    "roberta": SIZES | {"model_type": "roberta", "type_vocab_size": 1, "pad_token_id": 1},
    "xlm-roberta": SIZES | {"model_type": "xlm-roberta", "pad_token_id": 7},
    "mpnet": SIZES | {"model_type": "mpnet"},
    "distilbert": {"model_type": "distilbert", "vocab_size": 301, "dim": 100, "hidden_dim": 77}
    | {"n_layers": 2, "n_heads": 4, "max_position_embeddings": 300},
    "modernbert": SIZES
    | {"model_type": "modernbert", "hidden_size": 96, "num_hidden_layers": 3, "norm_eps": 1e-3}
    | {"local_attention": 38, "global_attn_every_n_layers": 2, "local_rope_theta": 50.0}
    | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
}
TEXTS = [
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "",
    " Ünïcödé, 天气 and [SEP] in a text. ",
    "The keeper counted the stairs, and then asked about the waves. " * 12,
]


def save_with_head(folder, family, head="", **changes):
    """`head` ends the name of transformers' class, as "ForSequenceClassification" does."""
    import transformers

    plain = SIZES | {"model_type": family, "hidden_size": 96, "num_key_value_heads": 2}
    config = json.loads(json.dumps((ENCODERS | CONFIGS).get(family, plain) | changes))
    model = getattr(transformers, f"AutoModel{head}").from_config(
        transformers.AutoConfig.for_model(**config)
    )
    return save_randomised(model, folder, "float32")


def add_modules(folder, pooling, *later, **body):
    """sentence-transformers' files. `later` names the modules after the pooling."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{x}": x for x in later}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    edit_json(folder / "sentence_bert_config.json", **body)
    return folder


def reference_rows(folder, tokens, head=""):
    """Hidden rows, or with a head its logits."""
    import torch
    import transformers

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(
        folder, dtype=torch.float32, **options
    )
    with torch.no_grad():
        return model(torch.tensor([tokens]))[0][0].numpy()
