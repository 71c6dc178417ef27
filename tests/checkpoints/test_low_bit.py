"""Files that mix low-bit types, against the same weights as the gguf package decodes them."""

import gguf
import numpy as np
import pytest
from support.checkpoints import edit_json
from support.driving import answer, chosen_logprobs, greedy, random_tokens, run
from support.formats import FORMATS
from support.gguf_files import converted, rewrite
from support.low_bit import EXPERTS, write_experts_model
from support.marks import full_except

from samebits import LLM, LoRARequest
from samebits.backends.cpu import instructions
from samebits.backends.cpu.kernels import terms

PROMPT, SCORED = random_tokens(40), greedy(6, prompt_logprobs=0)


def scores(model, prompt=PROMPT):
    with LLM(model) as llm:
        return np.array(chosen_logprobs(run(llm, prompt, SCORED).prompt_logprobs, prompt))


def widened(path):
    return rewrite(path, path.with_name("widened.gguf"), lambda name: "F32")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed") / "model.gguf"
    return write_experts_model(path, "IQ2_XS", attn_k="Q2_K", attn_v="Q4_K", ffn_up_exps="Q2_K")


def test_a_file_of_mixed_types_stays_compact_and_answers_as_its_weights(mixed, caplog):
    with LLM(mixed) as llm:
        weights = llm.engine.parts.weights
    assert "widened" not in caplog.text and weights.loader.bytes < 1.2 * mixed.stat().st_size
    assert {len(binding.spec.stored_formats) for binding, _ in weights.ledger.matrices} == {
        0,
        1,
        2,
        3,
    }
    expected = scores(widened(mixed))
    assert 0 < np.median(abs(scores(mixed) - expected)) < 0.03 * expected.std()


def test_no_schedule_changes_the_bits_of_mixed_types(mixed):
    expected = answer(run(LLM(mixed, enable_chunked_prefill=False, threads=1), PROMPT, SCORED))
    llm = LLM(mixed, max_num_batched_tokens=3, threads=3)
    llm.sleep(2)
    llm.wake_up()
    assert answer(run(llm, PROMPT, SCORED)) == expected


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "granite_hybrid", "gpt_oss"])
def test_mixed_rows_that_a_family_reorders(family, tmp_path, caplog):
    """These families interleave tensors, or take a matrix's rows in another order."""

    def kind_of(name):
        return (
            "Q8_0" if any(part in name for part in ("attn_q.", "attn_gate", "ffn_up")) else "IQ4_NL"
        )

    source = converted(family, tmp_path)
    path, prompt = rewrite(source, tmp_path / "mixed.gguf", kind_of), [x % 48 for x in PROMPT]
    assert any(x.spec.mixed for x, _ in LLM(path).engine.parts.weights.ledger.matrices)
    found, expected = (scores(model, prompt) for model in (path, widened(path)))
    assert np.median(abs(found - expected)) < 0.03 * expected.std() and "widened" not in caplog.text


def test_an_adapter_reaches_each_part_of_a_mixed_matrix(mixed, tmp_path):
    from safetensors.numpy import save_file

    random, factors = np.random.default_rng(0), {}
    for module, outputs in {"q_proj": 256, "k_proj": 64, "v_proj": 64}.items():
        name = f"base_model.model.model.layers.0.self_attn.{module}.lora_"
        factors[f"{name}A.weight"] = random.normal(0, 0.1, (2, 256)).astype("f")
        factors[f"{name}B.weight"] = random.normal(0, 0.5, (outputs, 2)).astype("f")
    save_file(factors, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=2)
    found, expected = (
        np.array(chosen_logprobs(output.prompt_logprobs, PROMPT))
        for model in (mixed, widened(mixed))
        for output in [
            run(LLM(model), PROMPT, SCORED, lora_request=LoRARequest("a", 1, str(tmp_path)))
        ]
    )
    assert np.median(abs(found - expected)) < 0.1 * np.median(abs(found - scores(mixed)))


@pytest.mark.full
def test_the_factors_of_nvfp4_tensors_and_of_each_expert(tmp_path):
    plain = write_experts_model(tmp_path / "plain.gguf", "NVFP4")
    factors = {"blk.0.attn_v": np.float32([1.7]), "blk.1.attn_q": np.float32([0.3])}
    for half in ("gate", "up", "down"):
        factors[f"blk.0.ffn_{half}_exps"] = (
            np.random.default_rng(len(half)).uniform(0.5, 2, EXPERTS).astype("f")
        )
    added = {
        f"{name}.{part}": x for name, x in factors.items() for part in ("scale", "input_scale")
    }
    scaled, tensors = rewrite(plain, tmp_path / "scaled.gguf", added=added), {}
    for tensor in gguf.GGUFReader(plain).tensors:
        if (factor := factors.get(tensor.name.removesuffix(".weight"))) is not None:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            tensors[tensor.name] = (values.reshape(len(factor), -1) * factor[:, None]).reshape(
                values.shape
            )
    expected = scores(
        rewrite(
            plain,
            tmp_path / "f.gguf",
            lambda name: "F32",
            without=tensors.__contains__,
            added=tensors,
        )
    )
    errors = (np.median(abs(scores(path) - expected)) for path in (scaled, plain))
    assert next(errors) < 0.1 * next(errors)


LOW_BIT = [name for name, form in FORMATS.items() if not form.is_basic]


@pytest.mark.parametrize("name", full_except(LOW_BIT, "IQ2_XS"))
def test_each_choice_of_instructions_that_this_cpu_has_passes_its_trial(name, caplog):
    """A choice that failed would be replaced by a slower one, and no answer would show that."""
    few = instructions.for_few_rows.__wrapped__(FORMATS[name])
    assert terms.EXPANDED in instructions.for_many_rows.__wrapped__(FORMATS[name]).suffix
    assert not caplog.text
    if name in ("Q2_K", "Q3_K", "IQ4_XS", "IQ1_M"):
        for suffix in {"", few.suffix}:
            expanding = instructions.Instructions(instructions.EXPANDING, suffix + terms.EXPANDED)
            assert instructions.sums_agree(expanding, FORMATS[name])
