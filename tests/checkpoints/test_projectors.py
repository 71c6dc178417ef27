"""A GGUF model with its `mmproj`, against the checkpoint that llama.cpp converted."""

import shutil

import gguf
import numpy as np
import pytest
from support.driving import chosen_logprobs, greedy, run
from support.gguf_files import converted, rewrite, save_seeing_original
from support.images import PREPROCESSORS, QWENS, VISION, picture, seeing

from samebits import LLM


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: save_seeing_original(tmp_path_factory.mktemp(name), name) for name in VISION}


def load(model, original, name, **options):
    """The tiny files have no tokenizer, and no file says how large Qwen's images may be."""
    sizes = {"size": PREPROCESSORS[name]["size"]} if name in QWENS else None
    return LLM(
        model,
        tokenizer=str(original),
        mm_processor_kwargs=sizes,
        kv_cache_dtype="float32",
        **options,
    )


def scores(llm, name, seed=0):
    output = run(
        llm, seeing(name, "See", picture(40, 16, seed), "this?"), greedy(1, prompt_logprobs=0)
    )
    return np.array(chosen_logprobs(output.prompt_logprobs, output.prompt_token_ids))


@pytest.mark.parametrize("name", VISION)
def test_images_are_seen_as_by_the_original(name, originals, tmp_path):
    converted(f"mmproj-{name}", tmp_path)
    llm = load(converted(name, tmp_path), originals[name], name)
    expected = scores(load(originals[name], originals[name], name), name)
    assert (
        abs(scores(llm, name) - expected).max()
        < 1e-4
        < 0.01
        < abs(scores(llm, name, 1) - expected).max()
    )


def test_the_swapped_names_of_early_files(originals, tmp_path):
    model, usual = converted("idefics3", tmp_path), converted("mmproj-idefics3", tmp_path)
    expected = scores(load(model, originals["idefics3"], "idefics3"), "idefics3")
    swapped = {
        x.name.replace("_up", "_x").replace("_down", "_up").replace("_x", "_down"): gguf.dequantize(
            x.data, x.tensor_type
        )
        for x in gguf.GGUFReader(usual).tensors
        if "ffn_" in x.name
    }
    early = rewrite(usual, tmp_path / "early", without=lambda name: "ffn_" in name, added=swapped)
    assert (
        scores(load(model, originals["idefics3"], "idefics3", mmproj=str(early)), "idefics3")
        == expected
    ).all()


def test_an_encoder_is_taken_unasked_only_if_it_plainly_belongs_to_the_model(tmp_path, caplog):
    def sees(**options):
        return LLM(model, **options).engine.parts.executor.runner.model.tower is not None

    model = converted("idefics3", tmp_path).rename(tmp_path / "Tiny-Q4_K_M.gguf")
    alone = LLM(model).fingerprint
    converted("mmproj-idefics3", tmp_path).rename(tmp_path / "mmproj-Tiny-f16.gguf")
    shutil.copy(model, tmp_path / "Tiny-UD-IQ2_XXS.gguf")
    original = save_seeing_original(tmp_path / "original", "idefics3")
    assert (
        sees(tokenizer=str(original)) and LLM(model, language_model_only=True).fingerprint == alone
    )
    shutil.copy(model, tmp_path / "Other-Q4_K_M.gguf")
    assert not sees() and sees(tokenizer=str(original), mmproj="mmproj-Tiny-f16.gguf")

    with pytest.raises(ValueError, match="is for another architecture than llama"):
        LLM(model, mmproj=str(converted("mmproj-qwen3_5_vl", tmp_path)))
    with pytest.raises(ValueError, match="is for a model of another width"):
        LLM(converted("llama", tmp_path), mmproj="mmproj-Tiny-f16.gguf")
    with pytest.raises(ValueError, match="mmproj is for a GGUF model"):
        LLM(original, mmproj="mmproj-Tiny-f16.gguf")
