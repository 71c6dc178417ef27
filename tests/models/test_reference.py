"""The ordinary families against transformers."""

import numpy as np
import pytest
from support.checkpoints import BF16, ORDINARY, REAL, write_model
from support.driving import answer, greedy, run
from support.reference import assert_like_transformers, error_against_transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits import LLM

STORY = (
    "The lighthouse keeper had not spoken to anyone for eleven weeks when the boat came in. It "
    "carried flour, lamp oil, two letters and a mathematician, who said she had come to count the "
    "waves. He showed her the stairs, all 214 of them, and asked how long the counting would take."
)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("family", ORDINARY)
def test_each_family_and_type(tmp_path, family, dtype):
    assert_like_transformers(write_model(tmp_path, family, dtype))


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
    assert_like_transformers(write_model(tmp_path, family, **changes))


def test_a_checkpoint_as_transformers_shards_it(tiny, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny).save_pretrained(tmp_path, max_shard_size="80KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_like_transformers(tmp_path)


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
        assert real.engine.intake.tokenizer.token_text(token) == tokenizer.decode([token])


def test_the_real_model_keeps_its_bits_under_another_schedule(real):
    prompts = [STORY, STORY[:150], "def fibonacci(n):"]
    params = greedy(12, temperature=0.9, top_p=0.9, seed=5)
    with LLM(REAL, max_num_batched_tokens=7, block_size=4, threads=1) as other:
        together = other.generate(prompts, params, use_tqdm=False)
        assert other.fingerprint == real.fingerprint
    assert together[1].num_cached_tokens > 0
    assert [answer(x) for x in together] == [answer(run(real, x, params)) for x in prompts]
