"""Every family as dense float64 NumPy, one token at a time. It shares no code with the engine."""

import json

import numpy as np

from .checkpoints import read_tensors


class Oracle:
    def __init__(self, folder, layout="last_exited", start=None):
        self.config = config = json.loads((folder / "config.json").read_text())
        self.w = {name: x.astype(np.float64) for name, x in read_tensors(folder).items()}
        self.family, self.layout, self.start = config["model_type"], layout, start
        self.loops = next(
            (config[k] for k in ("num_loops", "total_ut_steps", "mean_recurrence") if k in config),
            1,
        )
        self.eps = config.get("rms_norm_eps") or config["norm_eps"]
        self.dim = config["head_dim"]
        self.base = config.get("rope_theta") or config.get("rope_base", 10000)

    def generate(self, prompt, count, min_loops=1, max_loops=None, exit_threshold=1):
        """Greedy tokens, their logprobs and the depths that produced them."""
        self.history = []  # for each token: layer name -> its (key, value) in each loop
        for token in prompt:
            logits, depth = self.step(token, self.loops, self.loops, 1)
        tokens, logprobs, depths = [], [], []
        for _ in range(count):
            tokens.append(int(logits.argmax()))
            logprobs.append(-np.log(np.exp(logits - logits.max()).sum()))
            depths.append(depth)
            logits, depth = self.step(
                tokens[-1], min_loops, max_loops or self.loops, exit_threshold
            )
        return tokens, logprobs, depths

    def step(self, token, least, most, threshold):
        self.history.append({})
        if self.family == "huginn_raven":
            return self.huginn(token, most), most
        x, staying = self.w["model.embed_tokens.weight"][token], 1.0
        for depth in range(1, most + 1):
            for i in range(self.config["num_hidden_layers"]):
                x = self.llama_layer(f"model.layers.{i}", x)
            x = self.norm("model.norm", x)
            if threshold < 1:
                staying /= 1 + np.exp(self.linear("model.early_exit_gate", x)[0])
                if depth >= least and 1 - staying >= threshold:
                    break
        return self.linear("lm_head", x), depth

    def llama_layer(self, at, x):
        h = self.norm(f"{at}.input_layernorm", x)
        q, k, v = (self.linear(f"{at}.self_attn.{n}_proj", h).reshape(-1, self.dim) for n in "qkv")
        q, k = self.norm(f"{at}.self_attn.q_norm", q), self.norm(f"{at}.self_attn.k_norm", k)
        halves = slice(0, self.dim // 2), slice(self.dim // 2, None)
        mixed = self.linear(f"{at}.self_attn.o_proj", self.attend(at, q, k, v, halves))
        x = x + self.norm(f"{at}.input_layernorm_2", mixed)
        h = self.norm(f"{at}.post_attention_layernorm", x)
        inner = silu(self.linear(f"{at}.mlp.gate_proj", h)) * self.linear(f"{at}.mlp.up_proj", h)
        return x + self.norm(
            f"{at}.post_attention_layernorm_2", self.linear(f"{at}.mlp.down_proj", inner)
        )

    def huginn(self, token, loops):
        def stack(name, count, x):
            for at in (
                f"transformer.{name}.{i}" for i in range(self.config[f"n_layers_in_{count}"])
            ):
                q, k, v = self.linear(f"{at}.attn.Wqkv", self.norm(f"{at}.norm_1", x)).reshape(
                    3, -1, self.dim
                )
                bias, pairs = (
                    self.w[f"{at}.attn.qk_bias"][:, 0],
                    (slice(0, None, 2), slice(1, None, 2)),
                )
                mixed = self.attend(at, q + bias[0], k + bias[1], v, pairs)
                x = self.norm(f"{at}.norm_2", x + self.linear(f"{at}.attn.proj", mixed))
                gate, up = self.linear(f"{at}.mlp.fc", self.norm(f"{at}.norm_3", x)).reshape(2, -1)
                x = self.norm(f"{at}.norm_4", x + self.linear(f"{at}.mlp.proj", silu(gate) * up))
            return x

        embedded = self.w["transformer.wte.weight"][token] * self.config["n_embd"] ** 0.5
        e = stack("prelude", "prelude", embedded)
        s = self.start(len(self.history) - 1) if self.start else np.zeros_like(e)
        for _ in range(loops):
            s = stack(
                "core_block", "recurrent_block", self.linear("transformer.adapter", np.r_[s, e])
            )
        x = stack("coda", "coda", self.norm("transformer.ln_f", s))
        return self.linear("lm_head", self.norm("transformer.ln_f", x))

    def attend(self, layer, q, k, v, pairs):
        angles = (len(self.history) - 1) * self.base ** (-np.arange(0, self.dim, 2) / self.dim)
        q, k = ((x[:, pairs[0]] + 1j * x[:, pairs[1]]) * np.exp(1j * angles) for x in (q, k))
        own = self.history[-1].setdefault(layer, [])
        own.append((k, v))
        # An earlier token shows this loop, or its last if it left sooner or the layout is shared.
        depth = len(own) if self.layout == "last_exited" else None
        seen = [token[layer][:depth][-1] for token in self.history]
        keys, values = (
            np.repeat(part, len(q) // len(k), axis=1) for part in zip(*seen, strict=True)
        )
        scores = np.einsum("hd,thd->ht", q, keys.conj()).real / self.dim**0.5
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.einsum("ht,thd->hd", weights / weights.sum(axis=1, keepdims=True), values).ravel()

    def linear(self, name, x):
        return self.w[f"{name}.weight"] @ x + self.w.get(f"{name}.bias", 0)

    def norm(self, name, x):
        if f"{name}.weight" not in self.w:
            return x
        return (
            x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.eps) * self.w[f"{name}.weight"]
        )


def silu(x):
    return x / (1 + np.exp(-x))
