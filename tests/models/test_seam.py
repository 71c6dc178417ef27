"""A family needs only its file: the trace tells the engine the rest."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from support.checkpoints import LOOPED, ORDINARY, write_model
from support.driving import (
    answer,
    chosen_logprobs,
    drain,
    greedy,
    ids,
    poison_new_blocks,
    random_tokens,
    run,
)
from support.families import CONFIGS
from support.reference_backend import ReferenceBackend
from transformers import AutoModelForCausalLM

from samebits import LLM, models
from samebits.backends.cpu.ops import Recorder
from samebits.checkpoints.opening import open_checkpoint
from samebits.config import EngineConfig
from samebits.execution.flight import Flight
from samebits.execution.runner import Runner
from samebits.layers.attention import SelfAttention, attention_spec
from samebits.layers.rope import Rope
from samebits.layers.sizes import read_sizes
from samebits.loading.model import open_model
from samebits.models.llama import Llama

PROMPT = random_tokens(30)


def reference_logprobs(folder, load_format="auto", prepare=lambda model: None):
    """The family's own file over the PyTorch operations. Gives the model too."""
    config, backend = EngineConfig(kv_cache_dtype="float32"), ReferenceBackend()
    model, _ = open_model(open_checkpoint(folder), backend, config).load(load_format)
    prepare(model)
    runner = Runner(model, backend, config, defaultdict(lambda: 2), num_slots=1)
    depths = [runner.loops] * len(PROMPT)
    tables = dict.fromkeys(runner.trace.windows, np.arange(2, dtype=np.int32))
    _, hidden = runner.run(
        [Flight(tokens=PROMPT, start=0, tables=tables, depths=depths, first_wanted=0)]
    )
    logprobs = runner.logits(hidden).log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]], model


def assert_follows_the_reference(folder, **options):
    llm = LLM(folder, kv_cache_dtype="float32", **options)
    found = chosen_logprobs(run(llm, PROMPT, greedy(1, prompt_logprobs=0)).prompt_logprobs, PROMPT)
    assert found == pytest.approx(reference_logprobs(folder, **options)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", [*ORDINARY, *LOOPED, *CONFIGS])
def test_each_family_means_the_same_over_the_reference(folders, family):
    assert_follows_the_reference(folders[family])


def test_the_references_gradient_is_that_of_transformers(folders):
    folder, tokens = folders["qwen3"], torch.tensor([PROMPT])
    logprobs, model = reference_logprobs(
        folder, prepare=lambda x: x.embedding.data.requires_grad_()
    )
    (-logprobs.mean()).backward()
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs(tokens, labels=tokens).loss.backward()
    expected = theirs.model.embed_tokens.weight.grad
    assert (model.embedding.data.grad - expected).abs().max() < 1e-4 * expected.abs().max()


class Uneven(Llama):
    """Every other layer has other heads, and a RoPE of its own."""

    def read_attention(self, config, weights, index):
        if index % 2 == 0:
            return super().read_attention(config, weights, index)
        heads = {"num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 10}
        sizes = read_sizes(config.with_values(**heads))
        return SelfAttention.read(weights, sizes, attention_spec(sizes, Rope(10, 50.0)))


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    monkeypatch.setitem(models.FAMILIES, ("UnevenForCausalLM", "uneven"), Uneven)
    return write_model(tmp_path, "uneven", num_hidden_layers=3)


def test_layers_may_differ_in_geometry_and_rope(uneven):
    assert_follows_the_reference(uneven, load_format="dummy")
    block_bytes = 16 * 2 * 2 * (2 * 2 * 24 + 10)  # slots, K and V, bytes, and each layer's heads
    llm = LLM(uneven, load_format="dummy", kv_cache_memory_bytes=50 * block_bytes)
    assert llm.engine.last_step.free_blocks == 50


def test_every_cache_group_is_swapped_and_shared(uneven):
    options = {"scheduling_policy": "priority", "preemption_mode": "swap", "max_num_seqs": 1}
    llm = LLM(uneven, load_format="dummy", block_size=4, num_blocks=10, **options)
    poison_new_blocks(llm)
    llm.engine.add_request("slow", ids(PROMPT), greedy(), priority=1)
    while not llm.engine.step():
        pass
    llm.engine.add_request("urgent", ids(PROMPT[:9] + [7] * 21), greedy())
    outputs, steps = drain(llm.engine)
    assert steps[0].swapped_sequences == 1 and outputs["urgent"].num_cached_tokens == 8
    alone = LLM(uneven, load_format="dummy")
    for output in outputs.values():
        assert answer(output) == answer(run(alone, output.prompt_token_ids, greedy()))


def test_the_last_layer_computes_only_the_wanted_rows_past_its_cache(tiny):
    llm = LLM(tiny, max_num_batched_tokens=64)
    [layer] = llm.engine.parts.executor.runner.model.layers[-1:]
    linear, rows = Recorder.linear, []

    def watched(ops, x, weight, residual=None):
        rows.append((weight, ops._capacity[x.count]))
        return linear(ops, x, weight, residual)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "linear", watched)
        run(llm, PROMPT, greedy(1))
    matrices = (layer.mixer.qkv, layer.mixer.out, layer.mlp.up, layer.mlp.down)
    assert [count for x in matrices for weight, count in rows if weight is x] == [32, 1, 1, 1]
