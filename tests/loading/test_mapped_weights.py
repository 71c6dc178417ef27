"""Prepared files: the same bits as a plain load, and never the bits of a stale or damaged file."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.checkpoints import edit_tensors, read_tensors, write_model
from support.commands import in_process
from support.driving import answer, greedy, random_tokens, run
from support.low_bit import write_experts_model
from support.marks import full_except

from samebits import LLM
from samebits.backends.cpu.backend import CpuBackend
from samebits.checkpoints.prepared import PreparedFolder
from samebits.loading import preparing

PROMPT, PARAMS = random_tokens(30), greedy(6, prompt_logprobs=1)


def outcome(llm):
    return llm.fingerprint, answer(run(llm, PROMPT, PARAMS))


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "prepared"


@pytest.fixture
def load(kept):
    return lambda model, **options: LLM(model, prepared_dir=str(kept), **options)


@pytest.fixture
def made(monkeypatch):
    """The matrices that back ends have made from a checkpoint's tensors."""
    specs, make = [], CpuBackend.matrix
    monkeypatch.setattr(
        CpuBackend, "matrix", lambda self, spec, *x: specs.append(spec) or make(self, spec, *x)
    )
    return specs


CASES = {
    "packed": ("wide llama", {}),
    "int4": ("qwen3_moe", {"quantization": "int4"}),
    "packed experts": ("qwen3_moe", {}),
    "float32": ("huginn", {"dtype": "float32"}),
    "images": ("idefics3", {}),
    "gemma4": ("gemma4", {"pack_weights": False}),
}


@pytest.mark.parametrize("name", full_except(CASES, "packed", "int4", "packed experts"))
def test_a_prepared_file_is_mapped_unasked_and_gives_the_same_bits(name, folders, load, kept, made):
    model, options = folders[CASES[name][0]], CASES[name][1]
    expected = outcome(load(model, **options))
    assert not kept.exists()
    assert outcome(load(model, map_weights=True, **options)) == expected
    made.clear()
    llm = load(model, **options)
    assert outcome(llm) == expected and not made
    assert str(next(kept.iterdir())) in Path("/proc/self/maps").read_text()
    assert outcome(load(model, map_weights=False, **options)) == expected and made


def test_the_patches_of_packed_weights_move_with_them(tmp_path, load):
    model = write_model(tmp_path / "model", hidden_size=528, vocab_size=5000)
    head = read_tensors(model)["lm_head.weight"]
    head[::3, ::401] *= 2.0**-40
    edit_tensors(model, {"lm_head.weight": head})
    llm = load(model, map_weights=True)
    assert llm.engine.parts.executor.runner.model.unembedding.may_pack
    everything = greedy(1, logprobs=-1)
    assert answer(run(llm, PROMPT, everything)) == answer(
        run(LLM(model, pack_weights=False), PROMPT, everything)
    )


def test_mixed_types_are_mapped(tmp_path, load):
    model = write_experts_model(tmp_path / "a.gguf", "Q2_K", attn_v="Q4_K", ffn_up_exps="IQ2_XS")
    assert outcome(load(model, map_weights=True)) == outcome(LLM(model))


def test_other_options_get_another_file(tiny, load, kept):
    load(tiny, map_weights=True)
    for options in ({"quantization": "int8"}, {"dtype": "float16"}, {"load_format": "dummy"}):
        assert outcome(load(tiny, map_weights=True, **options)) == outcome(LLM(tiny, **options))
    assert len(list(kept.iterdir())) == 4


def test_a_changed_checkpoint_is_prepared_again_even_if_its_time_is_put_back(
    copy, load, kept, caplog
):
    before, path = outcome(load(copy, map_weights=True)), copy / "model.safetensors"
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2 // 2 * 2)
        file.write(bytes(4096))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert outcome(load(copy)) == outcome(LLM(copy)) != before
    assert "was made from other files" in caplog.text and len(list(kept.iterdir())) == 1


def test_another_release_prepares_again(tiny, load, made, monkeypatch):
    load(tiny, map_weights=True)
    monkeypatch.setattr(preparing, "_code_digest", lambda: "another")
    made.clear()
    load(tiny)
    assert made


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:-1],
    "cut in the middle": lambda data: data[:8192] + data[12288:],
    "another version": lambda data: data.replace(b"prepared-1", b"prepared-2", 1),
    "a weight": lambda data: flip(data, 5000),
    "the manifest": lambda data: flip(data, len(data) - 100),
    "the manifest's length": lambda data: flip(data, len(data) - 18),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_made_again(name, tiny, load, kept, caplog):
    expected, [path] = outcome(load(tiny, map_weights=True)), kept.iterdir()
    intact = path.read_bytes()
    path.unlink()
    path.write_bytes(DAMAGE[name](intact))
    assert outcome(load(tiny)) == expected
    assert "is damaged, so it is made again" in caplog.text and path.read_bytes() == intact


@pytest.mark.parametrize("size", [None, 100])
def test_a_file_that_changes_under_an_engine_gives_an_error(size, tiny, load, kept):
    llm, [path] = load(tiny, map_weights=True), kept.iterdir()
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.truncate(size) if size else file.write(bytes(20_000))
    with pytest.raises(OSError, match="it was changed while in use"):
        outcome(llm)
    assert not path.exists()


def test_an_update_and_a_sleep_leave_the_file_and_other_engines_alone(tiny, folders, load, kept):
    one, other, [path] = load(tiny, map_weights=True), load(tiny), kept.iterdir()
    expected, stored = outcome(other), path.read_bytes()
    one.sleep(2)
    one.wake_up()
    assert outcome(one) == expected
    one.update_weights(read_tensors(folders["stranger"]))
    assert outcome(one)[1] == outcome(LLM(folders["stranger"]))[1] != expected[1]
    other.reset_prefix_cache()
    assert outcome(other) == expected and path.read_bytes() == stored


def test_the_file_that_was_used_longest_ago_makes_room(tiny, tmp_path, load, kept):
    models = [shutil.copytree(tiny, tmp_path / name) for name in "abc"]
    engines = [load(model, map_weights=True) for model in models[:2]]
    size = next(kept.iterdir()).stat().st_size
    load(models[0])
    (kept / "abandoned.preparing").write_bytes(b"x")
    load(models[2], map_weights=True, prepared_dir_bytes=3 * size - 1)
    assert [x.model for x in PreparedFolder(str(kept)).all()] == [str(models[0]), str(models[2])]
    assert len(list(kept.iterdir())) == 2 and outcome(engines[1]) == outcome(engines[0])
    with pytest.raises(ValueError, match="but prepared_dir_bytes is"):
        load(models[1], map_weights=True, prepared_dir_bytes=size // 2)
    assert len(list(kept.iterdir())) == 2


def test_a_full_disk_is_named_and_leaves_nothing_behind(tiny, load, kept, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ValueError, match="has room for only"):
        load(tiny, map_weights=True)
    assert not list(kept.iterdir())


def test_a_stale_file_that_cannot_be_made_again_does_not_stop_a_start(
    tiny, load, monkeypatch, caplog
):
    expected = outcome(load(tiny, map_weights=True))
    monkeypatch.setattr(preparing, "_code_digest", lambda: "another")
    assert outcome(load(tiny, prepared_dir_bytes=1)) == expected
    assert "cannot be mapped" in caplog.text


def test_engines_that_start_together_prepare_once(tiny, load, made):
    expected, count = outcome(LLM(tiny)), len(made)
    with ThreadPoolExecutor(3) as pool:
        engines = list(pool.map(lambda _: load(tiny, map_weights=True), range(3)))
    assert len(made) == 2 * count and all(outcome(llm) == expected for llm in engines)


def test_the_commands_that_prepare_list_and_delete(copy, kept, tmp_path):
    def command(*words):
        return in_process(*words, "--prepared-dir", kept, "--download-dir", tmp_path)[1]

    assert "is prepared" in command("prepare", copy)
    command("prepare", copy, "--quantization", "int8")
    assert "(prepared, quantization=int8)" in command("list")
    listed = json.loads(command("list", "--json"))
    assert {x["prepared"]: x["bytes"] for x in listed} == {
        str(x): x.stat().st_size for x in kept.iterdir()
    }
    assert command("rm", f"{copy}/").count("Deleted the prepared file") == 2
    assert not list(kept.iterdir()) and (copy / "model.safetensors").exists()
