"""Outputs and modules, as scripts written for vLLM use them."""

import dataclasses
import importlib

import pytest
from support.driving import greedy, run
from support.training import write_adapter

import samebits
from samebits import CompletionOutput
from samebits.sampling_params import RequestOutputKind


def test_outputs_are_plain_dataclasses(llm, tiny, tmp_path):
    lora = write_adapter(tmp_path, tiny)
    output = run(llm, "a", greedy(), lora_request=lora)
    [choice], [fields] = output.outputs, dataclasses.asdict(output)["outputs"]
    assert fields["text"] == choice.text and CompletionOutput(**vars(choice)) == choice
    assert dataclasses.replace(choice, text="other").text == "other"
    choice.text, output.reward = "edited", 1.0
    assert output.metrics is None and output.lora_request == choice.lora_request == lora


def test_each_output_has_its_own_name_for_a_shared_adapter(llm, tiny, tmp_path):
    first = write_adapter(tmp_path, tiny)
    loras = [first, dataclasses.replace(first, lora_name="other")]
    outputs = llm.generate(["a", "b"], greedy(), lora_request=loras, use_tqdm=False)
    assert [output.lora_request for output in outputs] == loras


@pytest.mark.parametrize(
    "path",
    [
        "lora.request:LoRARequest",
        "logprobs:Logprob",
        "pooling_params:PoolingParams",
        "engine.arg_utils:EngineArgs",
        "sampling_params:RequestOutputKind",
    ],
)
def test_vllms_import_paths(path):
    module, name = path.split(":")
    assert getattr(importlib.import_module(f"samebits.{module}"), name) is getattr(samebits, name)


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_answer(llm, kind):
    [whole], seen = run(llm, "a", greedy()).outputs, []
    assert run(llm, "a", greedy(output_kind=int(kind))).outputs == [whole]
    llm.engine.add_request("a", "a", greedy(output_kind=kind))
    while llm.engine.has_unfinished_requests():
        seen += [output.outputs[0] for output in llm.engine.step()]
    assert (len(seen) == 1) == (kind == RequestOutputKind.FINAL_ONLY)
    parts = seen if kind == RequestOutputKind.DELTA else seen[-1:]
    assert "".join(part.text for part in parts) == whole.text
    for name in ("token_ids", "logprobs", "exit_loops"):
        assert [x for part in parts for x in getattr(part, name)] == getattr(whole, name)


def test_no_tokens_only_scores_the_prompt_which_may_fill_the_context(llm, tiny):
    prompt, short = list(range(5, 21)), samebits.LLM(tiny, max_model_len=16)
    output = run(short, prompt, greedy(0, prompt_logprobs=0, n=2))
    assert output.prompt_logprobs == run(llm, prompt, greedy(1, prompt_logprobs=0)).prompt_logprobs
    assert [(x.token_ids, x.text, x.finish_reason) for x in output.outputs] == [
        ([], "", "length")
    ] * 2
