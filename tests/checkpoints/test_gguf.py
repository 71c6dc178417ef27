"""GGUF files, against the checkpoints that they were made of and against the gguf package."""

import struct

import gguf
import numpy as np
import pytest
from support.driving import answer, chosen_logprobs, drain, greedy, ids, run
from support.formats import COMMON
from support.gguf_files import ORIGINALS, converted, rewrite, save_original
from support.low_bit import random_rows
from support.marks import full_except
from support.ops import Span, cpu_bench, normal, on_a_grid
from support.training import write_adapter

from samebits import LLM, PoolingParams
from samebits.backends.specs import MatrixSpec
from samebits.checkpoints.gguf.block_types import COMPACT
from samebits.checkpoints.gguf.header import TensorInfo
from samebits.checkpoints.gguf.types import GgufMatrix
from samebits.checkpoints.tensors.matrices import Gathered

PROMPT = np.random.default_rng(0).integers(3, 48, 40).tolist()
SCORED = greedy(6, prompt_logprobs=0)
# The converter works out their frequencies or rates of decay, and rounds those in its own way.
ROUNDED = ("llama3", "phi3", "qwen3_5", "qwen3_5_moe", "qwen3_next", "granite_hybrid")
ROUNDED += ("qwen4_exp", "nemotron_h", "nemotron_h_moe", "kimi_linear", "glm5_next")


def numbers(model, name, **options):
    with LLM(model, kv_cache_dtype="float32", **options) as llm:
        if name == "bert":
            return run(llm, PROMPT, PoolingParams(task="token_embed")).outputs.data.ravel()
        return np.array(chosen_logprobs(run(llm, PROMPT, SCORED).prompt_logprobs, PROMPT))


@pytest.fixture
def llama(tmp_path):
    return converted("llama", tmp_path)


@pytest.mark.parametrize("name", ORIGINALS)
def test_each_family_answers_as_its_original(name, tmp_path, caplog):
    expected = numbers(save_original(tmp_path / "original", name), name)
    path = converted(name, tmp_path)
    assert abs(numbers(path, name) - expected).max() <= (1e-4 if name in ROUNDED else 0)
    assert "has no place" not in caplog.text

    # Activations of 16 bits hardly move an answer, so a row or a column out of place would show.
    compact = rewrite(path, tmp_path / "compact.gguf", lambda name: "Q8_0")
    widened = rewrite(compact, tmp_path / "widened.gguf", lambda name: "F32")
    assert 0 < abs(numbers(compact, name) - numbers(widened, name)).max() < 0.02
    assert "widened" not in caplog.text


def random_matrix(kind, rows, inputs, path):
    """A stored matrix of random bytes, and what the package makes of them."""
    known, data = gguf.GGMLQuantizationType[kind], random_rows(kind, rows, inputs)
    data.tofile(path)
    info = TensorInfo(path, 0, kind, (rows, inputs), data.shape[1])
    return GgufMatrix(kind, info), gguf.dequantize(data, known)


STACKS = [*COMPACT, "NVFP4", "Q4_K with Q6_K", "Q5_0 with Q8_0", "MXFP4 with Q4_1"]


@pytest.mark.parametrize("stack", full_except(STACKS, *set(STACKS) & set(COMMON)))
def test_the_kernels_use_the_very_weights_that_the_package_reads(stack, tmp_path):
    kinds = stack.split(" with ")
    parts, values = zip(*(random_matrix(x, 70, 512, tmp_path / x) for x in kinds), strict=True)
    whole, expected, bench = Gathered(parts), np.vstack(values), cpu_bench()
    spec = MatrixSpec(outputs=len(whole), inputs=512, dtype=whole.dtype, stored=whole.format)
    matrix = bench.backend.matrix(spec, [whole.take(np.arange(len(whole)))], None)
    if len(kinds) == 1:
        assert matrix.storage.data.nbytes / 128 <= 1.14 * whole.row_bytes
    rows = bench.run(
        lambda ops, _: ops.embed(matrix), np.zeros((1, 1)), spans=[Span(range(len(whole)))]
    )
    assert (rows == expected).all()

    x = on_a_grid(normal(13, 512), 16 if spec.stored.bits == 8 else 8)
    stage = bench.stage(lambda ops, x: ops.linear(x, matrix), 512)
    found = stage(x)
    assert (abs(found - x.astype(float) @ expected.T) <= 2e-6 * abs(x) @ abs(expected).T).all()
    assert all((stage(x[:count]) == found[:count]).all() for count in (1, 2, 3, 4))


def test_another_type_is_widened_and_says_what_that_costs(llama, tmp_path, caplog):
    mixed = rewrite(
        llama, tmp_path / "mixed.gguf", lambda name: "Q4_0" if "attn_k" in name else None
    )
    widened = rewrite(mixed, tmp_path / "widened.gguf", lambda name: "F32")
    assert (numbers(mixed, "llama") == numbers(widened, "llama")).all()
    assert "No kernel keeps Q4_0" in caplog.text and "MB in place of" in caplog.text
    for kind in ("TQ1_0", "TQ2_0"):
        matrix, expected = random_matrix(kind, 3, 256, tmp_path / kind)
        assert not matrix.format and (matrix.floats() == expected).all()


@pytest.mark.full
def test_features_compose_with_quantised_weights(llama, tmp_path):
    path = rewrite(llama, tmp_path / "q.gguf", lambda name: "Q5_0" if "ffn" in name else "Q8_0")
    original = save_original(tmp_path / "original", "llama")
    lora, params = write_adapter(tmp_path / "lora", original), greedy(30, temperature=1, seed=0)
    plain = LLM(path, enable_chunked_prefill=False, enable_prefix_caching=False, threads=1)
    drafts = {"method": "quantized", "adaptive": False}
    llm = LLM(path, max_num_batched_tokens=7, speculative_config=drafts, threads=3)
    llm.sleep(2)
    llm.wake_up()
    llm.engine.add_request("a", ids(PROMPT), params, 0, lora)
    outputs, steps = drain(llm.engine)
    assert sum(step.accepted for step in steps) > 5 and llm.fingerprint == plain.fingerprint
    assert answer(outputs["a"]) == answer(run(plain, PROMPT, params, lora_request=lora))
    assert answer(outputs["a"]) != answer(run(plain, PROMPT, params))
    assert LLM(llama).fingerprint != llm.fingerprint
    with pytest.raises(ValueError, match="cannot be updated"):
        llm.update_weights(original)
    with pytest.raises(ValueError, match="would round it again"):
        LLM(path, quantization="int4")


def test_parts_are_found_from_any_of_them_and_a_missing_one_is_named(llama, tmp_path):
    (folder := tmp_path / "split").mkdir()
    rewrite(llama, folder / "tiny-BF16.gguf", split_max_tensors=15)
    parts = sorted(folder.iterdir())
    assert len(parts) == 3
    fingerprints = {LLM(x).fingerprint for x in (llama, parts[1], folder, f"{folder}:bf16")}
    assert len(fingerprints) == 1
    parts[2].unlink()
    with pytest.raises(ValueError, match=r"lacks the file tiny-BF16-00003-of-00003\.gguf"):
        LLM(parts[0])
    with pytest.raises(ValueError, match="one of 3 parts"):
        LLM(parts[0].rename(folder / "renamed.gguf"))


def test_files_beside_it_change_nothing_and_its_name_need_not_end_so(llama, tmp_path):
    before = LLM(llama).fingerprint
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).write_text("{}")
    assert LLM(llama.rename(tmp_path / "sha256-0123")).fingerprint == before


def patched(data, at, layout, value):
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


def after(data, text):
    return data.index(text) + len(text)


DAMAGE = {
    "is truncated$": lambda data: b"",
    "header goes on past its end": lambda data: data[:900],
    "the tensor .* ends at byte": lambda data: data[:-100],
    "is not a GGUF file": lambda data: b"<html>" + data,
    "Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1",
    "of version 1": lambda data: patched(data, 4, "<I", 1),
    "big-endian": lambda data: patched(data, 4, ">I", 3),
    "announces 1152921504606846976 entries": lambda data: patched(data, 8, "<Q", 2**60),
    "past its end": lambda data: patched(data, 24, "<Q", 2**62),
    "token_embd.weight ends at byte": lambda data: patched(
        data, after(data, b"token_embd.weight") + 12, "<Q", 2**50
    ),
    "token_embd.weight has the unknown type 999": lambda data: patched(
        data, after(data, b"token_embd.weight") + 20, "<I", 999
    ),
    "token_embd.weight has the type I8": lambda data: patched(
        data, after(data, b"token_embd.weight") + 20, "<I", 24
    ),
    "has the tensor ffn_uq.weight": lambda data: data.replace(b"ffn_up.weight", b"ffn_uq.weight"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(llama, cause):
    llama.write_bytes(DAMAGE[cause](llama.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        LLM(llama)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "architecture rwkv7; supported: llama"),
        ({"llama.block_count": 2**30}, "for 1073741824 layers"),
        ({"llama.block_count": 3}, "lacks the tensor for model.layers.2"),
        ({"llama.feed_forward_length": 2**30}, "its metadata implies"),
        ({"llama.attention.head_count": 6}, "do not fit the metadata"),
        ({"llama.attention.head_count": None}, "llama.attention.head_count in .* is missing"),
    ],
)
def test_metadata_that_does_not_fit_is_named(llama, tmp_path, metadata, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(rewrite(llama, tmp_path / "other.gguf", metadata=metadata))
