"""The outside oracle: transformers in float32."""

import sys

import numpy as np
import torch
from transformers import AutoConfig

from samebits import LLM

from .driving import chosen_logprobs, greedy, random_tokens, run
from .families import auto_class


def open_reference(model):
    """transformers' model with eager attention, which alone has soft caps and takes every size."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    kind = auto_class(AutoConfig.from_pretrained(model))
    opened = kind.from_pretrained(model, dtype=torch.float32, **options)
    if select := getattr(sys.modules[type(opened).__module__], "select_topk_indices", None):
        select.__defaults__ = (True,)  # an indexer's ties go to the lowest position
    return opened


@torch.no_grad()
def generate_with_transformers(model, prompt, count):
    """Greedy tokens and their logprobs, with no cache."""
    reference, tokens, logprobs = open_reference(model), [], []
    for _ in range(count):
        best = reference(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(best.indices.item())
        logprobs.append(best.values.item())
    return tokens, logprobs


def error_against_transformers(model, llm, prompt, count):
    """The largest logprob difference over prompt and output. Greedy tokens must be equal."""
    output = run(llm, prompt, greedy(count, prompt_logprobs=0))
    [choice], known = output.outputs, output.prompt_token_ids
    tokens = torch.tensor(known + choice.token_ids)
    with torch.no_grad():
        logprobs = open_reference(model)(tokens[None]).logits[0, :-1].log_softmax(-1)
    assert logprobs[len(known) - 1 :].argmax(-1).tolist() == choice.token_ids
    ours = chosen_logprobs(output.prompt_logprobs + choice.logprobs, tokens.tolist())
    return np.abs(logprobs.gather(1, tokens[1:, None])[:, 0].numpy() - ours).max()


def assert_like_transformers(folder, length=40):
    llm = LLM(folder, kv_cache_dtype="float32", max_num_batched_tokens=100)
    assert error_against_transformers(folder, llm, random_tokens(length), 12) < 1e-4
