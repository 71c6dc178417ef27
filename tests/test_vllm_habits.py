"""Python as vLLM's users write it."""

import argparse
import dataclasses

import pytest
from support.checkpoints import edit_json
from support.driving import greedy

from samebits import LLM, EngineArgs, TextPrompt, TokensPrompt
from samebits.config import EngineConfig
from samebits.sampling_params import SamplingParams, StructuredOutputsParams
from samebits.vllm_options.server import SERVER

HI = [{"role": "user", "content": "hi"}]


def test_accepted_options_change_no_bit(tiny, llm):
    options = {"trust_remote_code": True, "enforce_eager": True, "disable_log_stats": False}
    options |= {"tensor_parallel_size": 1, "tokenizer_mode": "auto", "reasoning_parser": "qwen3"}
    options |= {"enable_lora": False, "enable_prefix_caching": None, "quantization": None}
    with LLM(model=tiny, **options) as other:
        assert other.fingerprint == llm.fingerprint
        params = SamplingParams(seed=1, logprobs=1, best_of=1, logits_processors=[])
        answer = other.generate("hi", params, lora_request=None)[0].outputs
        assert answer == llm.generate("hi", SamplingParams(seed=1, logprobs=1))[0].outputs


def test_vllms_values_are_translated():
    import torch

    given = {"dtype": torch.bfloat16, "max_model_len": -1, "max_num_batched_tokens": "2K"}
    given |= {"revision": "v1", "tokenizer_revision": ""}
    expected = EngineConfig(dtype="bfloat16", max_num_batched_tokens=2048, revision="v1")
    assert EngineConfig.from_options(given) == expected


@pytest.mark.parametrize(
    ("call", "keywords"),
    [
        (
            lambda llm, **x: LLM("never/loaded", enforce_eager=True, **x),
            {
                "data_parallel_size": 2,
                "tokenizer_mode": "mistral",
                "quantization": "bitsandbytes",
                "kv_cache_dtype": "fp8",
                "structured_outputs_config": {"disable_any_whitespace": True},
            },
        ),
        (lambda llm, **x: SamplingParams(**x), {"best_of": 2, "logits_processors": [print]}),
        (lambda llm, **x: StructuredOutputsParams(regex="a", **x), {"whitespace_pattern": ""}),
        (lambda llm, **x: llm.chat(HI, **x), {"chat_template_content_format": "other"}),
    ],
)
def test_all_that_is_refused_is_named_at_once(llm, call, keywords):
    with pytest.raises(ValueError) as caught:
        call(llm, **keywords)
    lines = str(caught.value).splitlines()
    assert [line.split()[0] for line in lines] == list(keywords)
    assert all("did you mean" not in line for line in lines)


def test_a_refused_parameter_cannot_be_set_later():
    with pytest.raises(ValueError, match="logits_processors is not supported"):
        SamplingParams().logits_processors = [print]


def test_a_misspelt_keyword_is_still_a_type_error():
    with pytest.raises(TypeError, match="did you mean temperature"):
        SamplingParams(temperatur=0)


def test_no_option_is_both_accepted_and_refused():
    assert not SERVER.ignored.keys() & SERVER.neutral.keys()


def test_a_clone_shares_nothing():
    form = StructuredOutputsParams(choice=["a"])
    params = SamplingParams(stop=["x"], structured_outputs=form)
    clone = params.clone()
    assert clone == params
    clone.stop.append("y")
    clone.structured_outputs.choice.append("b")
    assert params == SamplingParams(stop=["x"], structured_outputs=form)


def test_typed_prompts_and_llm_engine_give_the_same_answer(llm):
    [expected] = llm.generate("hi", greedy(4))
    prompts = [TextPrompt(prompt="hi"), TokensPrompt(prompt_token_ids=expected.prompt_token_ids)]
    assert [x.outputs for x in llm.generate(prompts, greedy(4))] == [expected.outputs] * 2
    llm.llm_engine.add_request("a", prompts[1], greedy(4))
    choices = [llm.llm_engine.step()[0].outputs[0] for _ in range(4)]
    assert [x.finished() for x in choices] == [False, False, False, True]
    assert choices[-1].token_ids == expected.outputs[0].token_ids


def test_the_tokenizer_makes_the_prompt_of_chat(llm):
    tokenizer, [output] = llm.get_tokenizer(), llm.chat(HI, greedy(4))
    text = tokenizer.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    assert text == output.prompt == tokenizer.decode(output.prompt_token_ids)
    assert tokenizer.encode(text, add_special_tokens=False) == output.prompt_token_ids


def test_the_generation_prompt_can_be_left_out(llm):
    [whole], [bare] = (llm.chat(HI, greedy(1), add_generation_prompt=x) for x in (True, False))
    assert whole.prompt.startswith(bare.prompt) and "hi" in bare.prompt
    assert "assistant" in whole.prompt and "assistant" not in bare.prompt


def test_default_sampling_params_are_the_checkpoints(copy):
    edit_json(copy / "generation_config.json", max_new_tokens=3, top_k=7)
    with LLM(copy) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(max_tokens=3, top_k=7)


def test_a_script_takes_engine_options_from_its_command_line(tiny):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    flags = ["--model", str(tiny), "-tp", "1", "--enforce-eager", "--max-model-len", "0.1k"]
    flags += ["--no-enable-prefix-caching", "--block-size", "4"]
    args = parser.parse_args(flags)
    options = {"max_model_len": 100, "enable_prefix_caching": False, "block_size": 4}
    built = EngineArgs.from_cli_args(argparse.Namespace(own_flag=1, **vars(args)))
    assert built == EngineArgs(tiny, **options)
    for keywords in (vars(args), dataclasses.asdict(built)):
        with LLM(**keywords) as llm:
            assert vars(llm.engine.config).items() >= options.items()
