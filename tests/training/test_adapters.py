"""LoRA against PEFT. `promise/test_schedules.py` has it under every schedule."""

import shutil

import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.checkpoints import edit_json
from support.driving import answer, chosen_logprobs, drain, greedy, ids, random_tokens, run
from support.families import TRAINABLE
from support.images import picture, seeing
from support.reference import open_reference
from support.training import with_lora, write_adapter

from samebits import LLM, LoRARequest

PROMPT, PARAMS = random_tokens(40), greedy(6)
UNEVEN = {"rank_pattern": {"q_proj": 17}, "alpha_pattern": {"layers.0.mlp.up_proj": 9}}


def ask(llm, lora, prompt=PROMPT, params=PARAMS):
    return llm.generate(prompt, params, lora_request=lora, use_tqdm=False)[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, None) for family in TRAINABLE),
        ("llama", {"target_modules": ["k_proj", "lm_head"], "use_rslora": True}),
        ("gemma3", {"target_modules": ["lm_head"]}),
        ("gemma4", {}),
        ("qwen2", UNEVEN),
        ("wide llama", {"r": 70, "layers_to_transform": [1], "target_modules": ["down_proj"]}),
    ],
)
@torch.no_grad()
def test_like_peft(folders, family, settings, tmp_path):
    model = open_reference(folders[family])
    linear = [name for name, x in model.named_modules() if type(x).__name__ in ("Linear", "Conv1D")]
    if settings is None:
        left_out = ("lm_head", "kv_b_proj", "mixer.out_proj")  # PEFT refuses the last
        wanted = [name for name in linear if not name.endswith(left_out) and "visual" not in name]
        settings = {"target_modules": wanted}
    model = with_lora(model, **settings).eval()
    model.save_pretrained(tmp_path)
    tokens, params = torch.tensor(PROMPT), greedy(1, prompt_logprobs=0)
    expected = model(tokens[None]).logits[0, :-1].log_softmax(-1)[range(39), tokens[1:]]
    with LLM(folders[family], kv_cache_dtype="float32") as llm:
        for lora, is_adapted in ((LoRARequest("a", 1, tmp_path), True), (None, False)):
            found = chosen_logprobs(ask(llm, lora, params=params).prompt_logprobs, PROMPT)
            assert ((torch.tensor(found) - expected).abs().max() < 1e-3) == is_adapted


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_over_quantised_weights_it_has_about_the_same_effect(tiny, tmp_path, quantization):
    def effect(llm):
        outputs = [ask(llm, x, params=greedy(1, prompt_logprobs=0)) for x in (lora, None)]
        adapted, base = (torch.tensor(chosen_logprobs(x.prompt_logprobs, PROMPT)) for x in outputs)
        return adapted - base

    lora = write_adapter(tmp_path, tiny)
    effects = [effect(LLM(tiny, quantization=own)) for own in (None, quantization)]
    assert torch.cosine_similarity(*effects, dim=0) > (0.99 if quantization == "int8" else 0.8)


def test_keys_and_fingerprints_follow_its_bytes(llm, tiny, tmp_path):
    lora = write_adapter(tmp_path / "a", tiny)
    base, first = ask(llm, None), ask(llm, lora)
    copied = ask(llm, LoRARequest("other", 2, shutil.copytree(tmp_path / "a", tmp_path / "b")))
    assert (first.num_cached_tokens, copied.num_cached_tokens) == (0, 36)
    assert (answer(copied), copied.fingerprint) == (answer(first), first.fingerprint)
    write_adapter(tmp_path / "a", tiny, seed=1)
    replaced = ask(llm, lora)
    assert replaced.num_cached_tokens == 0 and answer(replaced) == answer(ask(LLM(tiny), lora))
    assert len({x.fingerprint for x in (base, first, replaced)}) == 3


def test_an_adapter_of_the_image_encoder_has_its_own_tiles(folders, tmp_path):
    folder, prompt = folders["idefics3"], seeing("idefics3", "See", picture(40, 16))
    lora = write_adapter(tmp_path, folder, modules=("out_proj",))
    with LLM(folder) as llm:
        base = answer(ask(llm, None, prompt))
        assert base != answer(ask(llm, lora, prompt)) == answer(ask(LLM(folder), lora, prompt))


@pytest.mark.parametrize(("most", "together"), [(None, 4), (2, 3), (1, 2)])
def test_max_loras(tiny, tmp_path, most, together):
    loras = [None, *(write_adapter(tmp_path / str(x), tiny, x, rank=x) for x in (1, 4, 9))]
    with LLM(tiny, max_loras=most) as llm:
        for index, lora in enumerate(loras):
            llm.engine.add_request(str(index), ids(PROMPT), PARAMS, lora_request=lora)
        outputs, steps = drain(llm.engine)
    assert max(len(step.grants) for step in steps) == together
    for index, lora in enumerate(loras):
        assert answer(outputs[str(index)]) == answer(ask(LLM(tiny), lora))


def test_a_folder_with_only_an_adapter_loads_its_base(llm, tiny, tmp_path):
    expected = ask(llm, write_adapter(tmp_path, tiny))
    with LLM(tmp_path) as alone:
        assert answer(run(alone, PROMPT, PARAMS)) == answer(expected)
        assert alone.fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"target_parameters": ["experts.down_proj"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [5]},
        {"a_setting_of_next_year": 1},
    ],
)
def test_unimplemented_settings_are_named(llm, tiny, tmp_path, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ask(llm, write_adapter(tmp_path, tiny, **setting))


def test_adapters_that_do_not_fit(llm, tiny, folders, tmp_path):
    def refused(message, lora, engine=llm):
        with pytest.raises(ValueError, match=message):
            ask(engine, lora)

    refused("must be a LoRARequest", "a")
    refused("adapter_config.json", LoRARequest("a", 1, tmp_path))
    refused("this model needs", write_adapter(tmp_path, folders["wide llama"]))
    refused("no tensor model.layers.2", write_adapter(tmp_path, folders["smollm3"]))
    refused("max_lora_rank", lora := write_adapter(tmp_path, tiny), LLM(tiny, max_lora_rank=2))
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    name, values = tensors.popitem()
    save_file(tensors, path)
    refused("only one of", lora)
    save_file(tensors | {name: values * float("nan")}, path)
    refused("NaN", lora)
    edit_json(tmp_path / "adapter_config.json", lora_alpha="eight")
    refused("lora_alpha", lora)
