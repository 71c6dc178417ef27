"""Whole tensors in an adapter are compared with the base model's."""

import pytest
import torch
from safetensors.torch import load_file
from support.driving import chosen_logprobs, greedy, random_tokens, run
from support.reference import open_reference
from support.training import with_lora

from samebits import LLM, LoRARequest

PROMPT = random_tokens(20)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_unchanged_ones_are_passed_over(tiny, tmp_path, targets, dtype):
    model = with_lora(open_reference(tiny), target_modules=targets)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert any("lora_" not in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    llm, lora = LLM(tiny, kv_cache_dtype="float32", dtype=dtype), LoRARequest("a", 1, tmp_path)
    found = run(llm, PROMPT, greedy(1, prompt_logprobs=0), lora_request=lora).prompt_logprobs
    expected = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)[range(19), PROMPT[1:]]
    assert chosen_logprobs(found, PROMPT) == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_changed_one_is_refused_by_name(llm, tiny, tmp_path):
    model = with_lora(open_reference(tiny), target_modules=["q_proj", "lm_head"])
    model.lm_head.base_layer.weight.data[7:9] += 1
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"replaces the tensor \S*lm_head\.base_layer\.weight"):
        run(llm, PROMPT, greedy(), lora_request=LoRARequest("a", 1, tmp_path))
