"""Small checkpoints for tests."""

import hashlib
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer

DATA = Path(__file__).parent.parent / "data"
TINY = DATA / "tiny"
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORDINARY = ["llama", "mistral", "qwen2", "qwen3"]
LOOPED = ["nanbeige", "ouro", "huginn"]
BF16 = ml_dtypes.bfloat16
EOS = 2

# Nothing here is a multiple of a vector's width.
AWKWARD = {
    "vocab_size": 301,
    "hidden_size": 100,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "eos_token_id": EOS,
}


def edit_json(path, drop=(), **changes):
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: x for key, x in values.items() if key not in drop}))


def publish(folder, cache, branch, template):
    """A commit of `org/model` in the Hub client's cache: that folder, with this chat template."""
    repository, commit = cache / "models--org--model", hashlib.sha1(template.encode()).hexdigest()
    snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    (snapshot / "chat_template.jinja").write_text(template)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / branch).write_text(commit)
    return snapshot


def read_tensors(folder):
    return {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}


def edit_tensors(folder, changes):
    tensors = read_tensors(folder) | changes
    save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")


def rename_tensors(folder, rename):
    tensors = read_tensors(folder)
    edit_tensors(folder, dict.fromkeys(tensors) | {rename(name): x for name, x in tensors.items()})


def write_model(folder, family="llama", dtype=BF16, seed=0, **changes):
    """Random weights, with a byte-level tokenizer and a ChatML template."""
    folder.mkdir(exist_ok=True)
    config = {"architectures": [f"{family.title()}ForCausalLM"], "model_type": family}
    config |= AWKWARD | changes
    edit_json(folder / "config.json", **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TINY / "ouro" / name, folder / name)

    random = np.random.default_rng(seed)
    hidden, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    tensors = {"model.embed_tokens.weight": random.normal(size=(config["vocab_size"], hidden))}

    def linear(name, outputs, inputs, bias=False):
        tensors[f"{name}.weight"] = random.normal(0, 1.5 / inputs**0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = random.normal(0, 0.5, outputs)

    def norm(name, size):
        tensors[f"{name}.weight"] = random.normal(1, 0.2, size)

    norm("model.norm", hidden)
    linear("lm_head", config["vocab_size"], hidden)
    for at in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        biased, mlp_biased = config.get("attention_bias"), config.get("mlp_bias")
        for name, size in {"q": q, "k": kv, "v": kv}.items():
            linear(f"{at}.self_attn.{name}_proj", size, hidden, biased or family == "qwen2")
        linear(f"{at}.self_attn.o_proj", hidden, q, biased)
        linear(f"{at}.mlp.gate_proj", inner, hidden, mlp_biased)
        linear(f"{at}.mlp.up_proj", inner, hidden, mlp_biased)
        linear(f"{at}.mlp.down_proj", hidden, inner, mlp_biased)
        norm(f"{at}.input_layernorm", hidden)
        norm(f"{at}.post_attention_layernorm", hidden)
        if family == "qwen3":
            norm(f"{at}.self_attn.q_norm", dim)
            norm(f"{at}.self_attn.k_norm", dim)
    save_file({k: x.astype(dtype) for k, x in tensors.items()}, folder / "model.safetensors")
    return folder


def write_parrot(folder, scripts):
    """A model that recites. Greedy decoding continues each script from any of its pieces, and
    ends the turn after its last. A piece is a token id, or text that becomes one new token.
    """
    size = 384
    write_model(
        folder, vocab_size=size, hidden_size=size, num_hidden_layers=1, max_position_embeddings=4096
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    head = np.zeros((size, size))
    head[EOS] = 0.5
    for script in scripts:
        tokenizer.add_tokens(
            [AddedToken(x, normalized=False) for x in script if isinstance(x, str)]
        )
        ids = [tokenizer.token_to_id(x) if isinstance(x, str) else x for x in script]
        head[ids[1:], ids[:-1]] = 1
    tokenizer.save(str(folder / "tokenizer.json"))
    tensors = {name: np.zeros_like(x) for name, x in read_tensors(folder).items()}
    tensors["model.embed_tokens.weight"] = np.eye(size).astype(BF16)
    tensors["model.norm.weight"] += BF16(1)
    tensors["lm_head.weight"] = head.astype(BF16)
    save_file(tensors, folder / "model.safetensors")
    return folder
