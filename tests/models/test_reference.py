"""The outside oracle: transformers in float32."""

import numpy as np
import pytest
import torch
from support.checkpoints import BF16, ORDINARY, REAL, write_model
from support.driving import answer, chosen_logprobs, greedy, random_tokens, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits import LLM

STORY = (
    "The lighthouse keeper had not spoken to anyone for eleven weeks when the boat came in. It "
    "carried flour, lamp oil, two letters and a mathematician, who said she had come to count the "
    "waves. He showed her the stairs, all 214 of them, and asked how long the counting would take."
)


def error_against_transformers(model, llm, prompt, count):
    """The largest logprob difference over prompt and output. Greedy tokens must be equal."""
    output = run(llm, prompt, greedy(count, prompt_logprobs=0))
    [choice], known = output.outputs, output.prompt_token_ids
    tokens = torch.tensor(known + choice.token_ids)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        logprobs = reference(tokens[None]).logits[0, :-1].log_softmax(-1)
    assert logprobs[len(known) - 1 :].argmax(-1).tolist() == choice.token_ids
    ours = chosen_logprobs(output.prompt_logprobs + choice.logprobs, tokens.tolist())
    return np.abs(logprobs.gather(1, tokens[1:, None])[:, 0].numpy() - ours).max()


def check(folder, length=40):
    llm = LLM(folder, kv_cache_dtype="float32", max_num_batched_tokens=100)
    assert error_against_transformers(folder, llm, random_tokens(length), 12) < 1e-3


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("family", ORDINARY)
def test_each_family_and_type(tmp_path, family, dtype):
    check(write_model(tmp_path, family, dtype))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True, "head_dim": 128}),
        ("llama", {"num_hidden_layers": 1, "num_key_value_heads": 4}),
        (
            "mistral",
            {"hidden_size": 33, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 6},
        ),
    ],
)
def test_other_shapes(tmp_path, family, changes):
    check(write_model(tmp_path, family, **changes))


TRAINED = {"original_max_position_embeddings": 128}
ROPES = [
    {"rope_type": "default"},
    {"type": "linear", "factor": 4.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **TRAINED,
    },
    {"type": "yarn", "factor": 4.0, **TRAINED},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "beta_fast": 8,
        "beta_slow": 2,
        "truncate": False,
        **TRAINED,
    },
    {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5, **TRAINED},
    {"rope_type": "yarn", "factor": 2.0, "attention_factor": 0.8},
]


@pytest.mark.parametrize("rope", ROPES, ids=str)
@pytest.mark.parametrize("layout", ["rope_scaling", "rope_parameters"])
def test_rope_on_a_long_prompt(tmp_path, rope, layout):
    base = {"rope_theta": 500000.0}
    changes = {layout: rope} | base if layout == "rope_scaling" else {layout: rope | base}
    check(write_model(tmp_path, **changes), length=480)


def test_a_checkpoint_as_transformers_shards_it(tiny, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny).save_pretrained(tmp_path, max_shard_size="80KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check(tmp_path)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-3), ("auto", 3e-2)])
def test_the_real_model(dtype, bound):
    with LLM(REAL, kv_cache_dtype=dtype) as llm:
        assert error_against_transformers(REAL, llm, STORY, 30) < bound


def test_the_real_chat_template_and_text(real):
    tokenizer = AutoTokenizer.from_pretrained(REAL)
    messages = [{"role": "user", "content": "What is the capital of France? 天气 🙂"}]
    [output] = real.chat(messages, greedy(40, ignore_eos=False), use_tqdm=False)
    [choice] = output.outputs
    assert (
        output.prompt_token_ids
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert "Paris" in choice.text
    for token in range(0, len(tokenizer), 7):
        assert real._tokenizer.token_text(token) == tokenizer.decode([token])


def test_the_real_model_keeps_its_bits_under_another_schedule(real):
    prompts = [STORY, STORY[:150], "def fibonacci(n):"]
    params = greedy(12, temperature=0.9, top_p=0.9, seed=5)
    with LLM(REAL, max_num_batched_tokens=7, block_size=4, threads=1) as other:
        together = other.generate(prompts, params, use_tqdm=False)
        assert other.fingerprint == real.fingerprint
    assert together[1].num_cached_tokens > 0
    assert [answer(x) for x in together] == [answer(run(real, x, params)) for x in prompts]
