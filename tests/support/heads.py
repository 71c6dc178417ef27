"""Tiny draft heads, and their forward passes in PyTorch, written from the references' equations.

A head's row i has token i and the state of position i - 1, which for the first row is zeros.
"""

import json
import re

import numpy as np
from safetensors.numpy import save_file

from .checkpoints import BF16, edit_json, edit_tensors, read_tensors
from .families import FULL, as_transformers_config, auto_class, save_randomised

MTP_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp", "deepseek_v3", "deepseek_v32")
MTP_FAMILIES += ("glm4_moe", "glm4_moe_lite", "glm5_next", "deepseek_v4")
# A model of only the head's layer has these, wherever its family has the key.
ONE_LAYER = {
    "num_hidden_layers": 1,
    "full_attention_interval": 1,
    "layer_types": [FULL],
    "mlp_layer_types": ["sparse"],
    "indexer_types": ["full"],
    "mlp_only_layers": [],
    "ple_layer_ids": [],
    "first_k_dense_replace": 0,
    "compress_ratios": [0],
    "num_hash_layers": 0,
}


def _random(shapes, seed=0, norm_mean=1):
    random = np.random.default_rng(seed)
    return {
        name: random.normal(*(norm_mean, 0.2) if len(x) == 1 else (0, 0.12), x).astype(BF16)
        for name, x in shapes.items()
    }


def _mtp_names(config):
    """The modules of a family's head: its layer, its ending, two norms and the projections."""
    kind, last = config["model_type"], f"model.layers.{config['num_hidden_layers']}"
    if kind.startswith("qwen"):
        matrices = ["mtp.fc_embedding", "mtp.fc_hidden"] if "qwen4" in kind else ["mtp.fc"]
        return (
            "mtp.layers.0",
            "mtp",
            "mtp.pre_fc_norm_embedding",
            "mtp.pre_fc_norm_hidden",
            matrices,
        )
    if kind == "deepseek_v4":
        own = "model.mtp.0"
        return own, own, f"{own}.enorm", f"{own}.hnorm", [f"{own}.e_proj", f"{own}.h_proj"]
    last = last.replace("model.", "model.language_model.") if kind == "glm5_next" else last
    return last, f"{last}.shared_head", f"{last}.enorm", f"{last}.hnorm", [f"{last}.eh_proj"]


def add_mtp(folder, config):
    """Give a saved model a head, whose layer and ending are those of a model of one layer."""
    alone = config | {key: x for key, x in ONE_LAYER.items() if key in config}
    if "n_routed_experts" in config and "compress_ratios" not in config:
        alone |= {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    alone = as_transformers_config(alone)
    donor = save_randomised(auto_class(alone).from_config(alone), folder / "donor")
    layer, ending, embedding_norm, state_norm, matrices = _mtp_names(config)
    tensors, kind, hidden = {}, config["model_type"], config["hidden_size"]
    for name, values in read_tensors(donor).items():
        name = re.sub(r"^(model\.)?(language_model\.)?", "", name)
        if name.startswith("layers.0.") and not (kind == "glm5_next" and "hc_" in name):
            tensors[name.replace("layers.0", layer)] = values
        elif name.startswith(("norm.", "hc_head", "hyper_connection_mixer")):
            tensors[f"{ending}.{name}"] = values
    streams = config["hc_count"] if "qwen4" in kind else 1
    shapes = {f"{x}.weight": (hidden, 2 * hidden // len(matrices)) for x in matrices}
    shapes |= {f"{embedding_norm}.weight": (hidden,), f"{state_norm}.weight": (streams * hidden,)}
    edit_tensors(folder, tensors | _random(shapes, norm_mean=not kind.startswith("qwen")))
    saved = json.loads((folder / "config.json").read_text())
    key = "mtp_num_hidden_layers" if kind.startswith("qwen") else "num_nextn_predict_layers"
    own = {"text_config": saved["text_config"] | {key: 1}} if "text_config" in saved else {key: 1}
    edit_json(folder / "config.json", **own)
    return folder


def _rms(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _tensors(folder):
    import torch

    return {k: torch.tensor(x.astype(np.float32)) for k, x in read_tensors(folder).items()}


def _body(model):
    return getattr(model.model, "language_model", model.model)


class MtpReference:
    def __init__(self, folder, config):
        from .reference import open_reference

        self.target, self.donor = open_reference(folder), _body(open_reference(folder / "donor"))
        self.kind, self.eps = config["model_type"], config["rms_norm_eps"]
        self.has_streams = self.kind.startswith(("qwen4", "deepseek_v4"))
        _, _, *norms, matrices = _mtp_names(config)
        tensors = _tensors(folder)
        self.norms = [tensors[f"{x}.weight"] + self.kind.startswith("qwen") for x in norms]
        self.matrices = [tensors[f"{x}.weight"] for x in matrices]

    def states(self, tokens):
        body, outputs = _body(self.target), []
        with body.layers[-1].register_forward_hook(lambda *x: outputs.append(x[-1])):
            hidden = body(tokens[None], use_cache=False).last_hidden_state
        self.shape = outputs[0].shape[2:] if self.has_streams else None
        return outputs[0][0].flatten(1) if self.has_streams else hidden[0]

    def forward(self, tokens, previous):
        """Each row's logits and state."""
        import torch

        token = _rms(_body(self.target).embed_tokens(tokens), self.norms[0], self.eps)
        streams = previous.unflatten(1, (-1, token.shape[1]))
        streams = _rms(streams, self.norms[1].view(-1, token.shape[1]), self.eps)
        both = torch.cat([token[:, None].expand_as(streams), streams], -1)
        x = (both @ torch.cat(self.matrices, 1).T).flatten(1)[None]
        layer, outputs = self.donor.layers[0], []
        if self.kind == "glm5_next":
            hidden = self.donor.norm(self._in_one_stream(layer, tokens, x))
            return self.target.lm_head(hidden[0]), hidden[0]
        x = x.unflatten(2, self.shape) if self.has_streams else x
        with (
            layer.register_forward_pre_hook(lambda _, given: (x, *given[1:])),
            layer.register_forward_hook(lambda *x: outputs.append(x[-1])),
        ):
            hidden = self.donor(tokens[None], use_cache=False).last_hidden_state[0]
        return self.target.lm_head(hidden), outputs[0][0].flatten(1) if self.has_streams else hidden

    def _in_one_stream(self, layer, tokens, x):
        given = {}
        with layer.self_attn.register_forward_pre_hook(
            lambda _, __, named: given.update(named), with_kwargs=True
        ):
            self.donor(tokens[None], use_cache=False)
        x = x + layer.self_attn(**given | {"hidden_states": layer.input_layernorm(x)})[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))


def write_eagle3(folder, target, nested=False, seed=0, own=(), **options):
    """A random head. `own` may name "embed_tokens", "q_norm" and "d2t", which it then has."""
    theirs = json.loads((target / "config.json").read_text())
    theirs = theirs.get("text_config", theirs)
    width, vocab, count = theirs["hidden_size"], theirs["vocab_size"], theirs["num_hidden_layers"]
    hidden, drafted = options.pop("hidden_size", width), 200 if "d2t" in own else vocab
    layer = {"hidden_size": hidden, "intermediate_size": 50, "num_attention_heads": 4}
    layer |= {"num_key_value_heads": 2, "head_dim": 14, "rope_theta": 300.0, "rms_norm_eps": 1e-4}
    layer |= {"vocab_size": vocab, "num_hidden_layers": options.pop("num_hidden_layers", 1)}
    taps = options.pop("taps", sorted({0, count // 2, count - 1}))
    config = {"draft_vocab_size": drafted, "target_hidden_size": width} | options
    listed = {"eagle_aux_hidden_state_layer_ids": taps} if taps else {}
    if nested:  # as the speculators library writes it
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer} | listed
    else:
        config |= layer | {"eagle_config": options.get("eagle_config", {}) | listed}
    taps = taps or range(3)
    shapes = {"fc": (hidden, len(taps) * width), "norm": (hidden,), "lm_head": (drafted, hidden)}
    shapes |= {"input_norm": (len(taps) * width,)} if options.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{x}": (width,) for x in range(len(taps)) if options.get("fc_norm")}
    shapes |= {"embed_tokens": (vocab, hidden)} if "embed_tokens" in own else {}
    for index in range(layer["num_hidden_layers"]):
        inputs = hidden if index else 2 * hidden
        parts = {f"self_attn.{x}_proj": (56 if x == "q" else 28, inputs) for x in "qkv"}
        parts |= {f"self_attn.{x}_norm": (14,) for x in "qk" if "q_norm" in own}
        parts |= {"self_attn.o_proj": (hidden, 56), "mlp.down_proj": (hidden, 50)}
        parts |= {"mlp.gate_proj": (50, hidden), "mlp.up_proj": (50, hidden)}
        norms = ["input_layernorm", "post_attention_layernorm", *["hidden_norm"] * (not index)]
        prefix = f"layers.{index}" if nested else "midlayer"
        shapes |= {f"{prefix}.{k}": x for k, x in (parts | dict.fromkeys(norms, (hidden,))).items()}
    tensors = _random({f"{name}.weight": x for name, x in shapes.items()}, seed)
    if "d2t" in own:
        tokens = np.sort(np.random.default_rng(0).permutation(vocab)[:drafted])
        tensors |= {"d2t": tokens - np.arange(drafted), "t2d": np.isin(np.arange(vocab), tokens)}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Eagle3Reference:
    def __init__(self, folder, target):
        from .reference import open_reference

        config = json.loads((folder / "config.json").read_text())
        if nested := config.get("transformer_layer_config"):
            config = {"norm_before_residual": True} | nested | config
        self.config, self.target = config | config.get("eagle_config", {}), open_reference(target)
        self.tensors = {
            name.replace("midlayer", "layers.0").removesuffix(".weight"): x
            for name, x in _tensors(folder).items()
        }

    def norm(self, x, name):
        has_it = name in self.tensors
        return _rms(x, self.tensors[name], self.config["rms_norm_eps"]) if has_it else x

    def states(self, tokens):
        import torch

        *inputs, hidden = (x[0] for x in self.target(tokens[None], output_hidden_states=True)[-1])
        if not self.config.get("use_aux_hidden_state", True):
            return hidden
        usual = (2, len(inputs) // 2, len(inputs) - 3)
        layers = self.config.get("eagle_aux_hidden_state_layer_ids", usual)
        parts = self.norm(torch.cat([inputs[x] for x in layers], 1), "input_norm")
        parts = [self.norm(x, f"fc_norm.{n}") for n, x in enumerate(parts.chunk(len(layers), 1))]
        return torch.cat(parts, 1) @ self.tensors["fc"].T

    def forward(self, tokens, previous):
        import torch

        config, tensors = self.config, self.tensors
        table = tensors.get("embed_tokens", self.target.get_input_embeddings().weight)
        normed = self.norm(previous, "layers.0.hidden_norm")
        x = normed if config.get("norm_before_residual") else previous
        for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
            given = self.norm(
                table[tokens] if layer == "layers.0" else x, f"{layer}.input_layernorm"
            )
            x = x + self.attend(
                torch.cat([given, normed], 1) if layer == "layers.0" else given, layer
            )
            given = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (given @ tensors[f"{layer}.mlp.{x}_proj"].T for x in ("gate", "up"))
            x = x + (gate * gate.sigmoid() * up) @ tensors[f"{layer}.mlp.down_proj"].T
        hidden = self.norm(x, "norm")
        logits = torch.full((len(tokens), config["vocab_size"]), -torch.inf)
        drafted = torch.arange(config["draft_vocab_size"]) + tensors.get("d2t", 0)
        logits[:, drafted.long()] = hidden @ tensors["lm_head"].T * config.get("logit_scale", 1)
        return logits, hidden if config.get("norm_output") else x

    def attend(self, x, layer):
        import torch

        dim, own = self.config["head_dim"], f"{layer}.self_attn"
        q, k, v = ((x @ self.tensors[f"{own}.{y}_proj"].T).view(len(x), -1, dim) for y in "qkv")
        rates = self.config["rope_theta"] ** (-torch.arange(0, dim, 2) / dim)
        turns = torch.exp(1j * torch.arange(len(x))[:, None, None] * rates)
        q, k = (
            torch.complex(*self.norm(rows, f"{own}.{name}_norm").chunk(2, -1)) * turns
            for name, rows in (("q", q), ("k", k))
        )
        k, v = (y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k.conj()).real / dim**0.5
        scores += torch.full((len(x), len(x)), -torch.inf).triu(1)
        mixed = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v)
        return mixed.flatten(1) @ self.tensors[f"{own}.o_proj"].T


def reference_logits(reference, known, drafts):
    """The logits for the draft that follows the known tokens and these drafts."""
    import torch

    with torch.no_grad():
        states = reference.states(torch.tensor(known))[:-1]
        previous = torch.cat([torch.zeros_like(states[:1]), states])
        for count in range(len(drafts) + 1):
            logits, states = reference.forward(torch.tensor([*known, *drafts[:count]]), previous)
            previous = torch.cat([previous, states[-1:]])
    return logits[-1].numpy()


def record_logits(patch):
    """A dict that gains each draft's logits, by the known tokens and the earlier drafts."""
    from samebits.execution.drafting import head

    recorded, sample = {}, head.sample_drafts

    def recording(backend, proposals, logits, vocab):
        for proposal, row in zip(proposals, backend.download(logits, vocab), strict=True):
            recorded[tuple(proposal.span.seq.tokens), tuple(proposal.drafts)] = row
        sample(backend, proposals, logits, vocab)

    patch.setattr(head, "sample_drafts", recording)
    return recorded
