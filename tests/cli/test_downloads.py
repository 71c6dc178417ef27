"""`pull`, `list` and `rm`, with a Hub of our own on loopback."""

import json

import pytest
from huggingface_hub import constants, scan_cache_dir
from support.checkpoints import edit_json
from support.commands import in_process
from support.gguf_files import converted
from support.hub import serving

from samebits import LLM


@pytest.fixture
def cache(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with serving(copy, monkeypatch):
        yield tmp_path / "cache"


def command(cache, *words):
    prepared = [] if words[0] == "pull" else ["--prepared-dir", cache / "prepared"]
    return in_process(*words, "--download-dir", cache, *prepared)[1]


def listed(cache):
    return {x["name"]: x for x in json.loads(command(cache, "list", "--json"))}


def test_a_pulled_model_loads_offline_until_it_is_removed(copy, cache, monkeypatch):
    assert not listed(cache)
    for name in ("org/model", "org/twin"):  # they have the same commit
        assert "generate, chat" in command(cache, "pull", name)
    assert listed(cache)["org/model"]["bytes"] == sum(x.stat().st_size for x in copy.iterdir())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert LLM("org/model", download_dir=cache).fingerprint == LLM(copy).fingerprint
    with pytest.raises(ValueError, match=r"Did you mean org/model\?"):
        LLM("Model", download_dir=cache)
    with pytest.raises(ValueError, match="A Hub id looks like"):
        LLM("smollm2:135m", download_dir=cache)

    with pytest.raises(ValueError, match=r"org/twins is not downloaded\. Did you mean org/twin"):
        command(cache, "rm", "org/model", "org/twins")
    assert "org/model" in command(cache, "list")
    command(cache, "rm", "org/model")
    assert [x.repo_id for x in scan_cache_dir(cache).repos] == ["org/twin"]


def test_a_model_that_cannot_run_is_refused_before_its_weights_come(copy, cache):
    edit_json(copy / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    with pytest.raises(ValueError, match="ovel"):
        command(cache, "pull", "org/model")
    assert "(no weights)" in command(cache, "list")


def test_one_gguf_file_comes_and_goes_alone(copy, cache, tmp_path):
    first = converted("llama", tmp_path).rename(copy / "m-Q8_0.gguf")
    (copy / "m-F16.gguf").write_bytes(first.read_bytes() + b"\0")
    for name in ("org/model:q8_0", "org/model/m-F16.gguf"):
        command(cache, "pull", name)
    assert list(listed(cache)) == ["org/model/m-F16.gguf", "org/model/m-Q8_0.gguf"]
    command(cache, "rm", "org/model:Q8_0")
    assert list(listed(cache)) == ["org/model/m-F16.gguf"]
