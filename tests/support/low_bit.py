"""Random rows in GGUF's quantised types, and small models that are made of them."""

import gguf
import numpy as np

HIDDEN, VOCAB, EXPERTS = 256, 272, 8


def random_rows(kind, rows, inputs, sizes=(1e-4, 1e4), seed=0):
    """Random bytes, of which only blocks whose largest weight lies within `sizes` are kept."""
    known = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[known]
    random, count = np.random.default_rng([size, seed]), rows * inputs // block
    data = random.integers(0, 256, (min(64 * count, 2**20 // size), size), np.uint8)
    with np.errstate(all="ignore"):
        largest = abs(gguf.dequantize(data, known)).max(1)
    data = data[(largest > sizes[0]) & (largest < sizes[1])]
    return data[random.integers(len(data), size=count)].reshape(rows, -1)


def write_experts_model(path, usual, **kinds):
    """A Qwen3-MoE of two layers. A matrix has the type `usual`, unless `kinds` has its name."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    sizes = {"block_count": 2, "context_length": 256, "embedding_length": HIDDEN}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 1, "attention.key_length": 64}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": 2, "feed_forward_length": HIDDEN}
    for key, value in (sizes | {"expert_feed_forward_length": HIDDEN}).items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    layer = {"attn_q": [HIDDEN], "attn_k": [64], "attn_v": [64], "attn_output": [HIDDEN]}
    layer |= {f"ffn_{x}_exps": [EXPERTS, HIDDEN] for x in ("gate", "up", "down")}
    matrices = {f"blk.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    for seed, (name, shape) in enumerate(
        (matrices | {"token_embd": [VOCAB], "output": [VOCAB]}).items()
    ):
        kind = kinds.get(name.rpartition(".")[2], usual)
        data = random_rows(kind, np.prod(shape), HIDDEN, (0.05, 0.3), seed).reshape(*shape, -1)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    norms = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn_q_norm": 64, "attn_k_norm": 64}
    for i in range(2):
        router = np.random.default_rng(i).normal(0, 0.1, (EXPERTS, HIDDEN))
        writer.add_tensor(f"blk.{i}.ffn_gate_inp.weight", router.astype("f"))
        for name, width in norms.items():
            writer.add_tensor(f"blk.{i}.{name}.weight", np.ones(width, "f"))
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, "f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
