"""Downloads, from a Hub of our own on loopback."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.checkpoints import REAL, edit_json, publish
from support.gguf_files import converted, rewrite
from support.hub import COMMIT, serving

from samebits import LLM

LACKING = {
    "the tree": {"/tree/": 404},
    "the tree, for now": {"/tree/": 503},
    "the API": {"/api/": 404},
}


@pytest.fixture
def hub(copy, monkeypatch):
    """A Hub on loopback that serves `copy`."""
    monkeypatch.setattr(
        "huggingface_hub.utils._http.time",
        SimpleNamespace(**vars(time) | {"sleep": lambda _: None}),
    )
    with serving(copy, monkeypatch) as server:
        yield server


@pytest.fixture
def cache(hub, tmp_path):
    return tmp_path / "cache"


@pytest.mark.parametrize("lacking", LACKING)
@pytest.mark.parametrize(
    "cached", [[], ["config.json"], ["config.json", "model.safetensors"]], ids=len
)
def test_a_hub_that_lacks_a_route_gives_the_same_model(
    copy, hub, cache, lacking, cached, monkeypatch
):
    edit_json(copy / "generation_config.json", temperature=0.3)
    (copy / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (copy / name).write_text(f"{{{{ '{name}' }}}}")
    hub.statuses = LACKING[lacking]
    for name in cached:
        huggingface_hub.hf_hub_download("org/model", name, cache_dir=cache)
    assert LLM("org/model", download_dir=cache).fingerprint == LLM(copy).fingerprint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert LLM("org/model", download_dir=cache).fingerprint == LLM(copy).fingerprint


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_error_is_not_taken_for_an_absent_file(copy, hub, cache, status):
    edit_json(copy / "generation_config.json", temperature=0.3)
    hub.statuses = {"/tree/": status, "generation_config": status}
    with pytest.raises(ValueError, match=rf"did not give generation_config\.json.*{status}"):
        LLM("org/model", download_dir=cache)


def test_a_listed_model_loads_from_the_cache_while_the_hub_is_down(hub, cache):
    expected = LLM("org/model", download_dir=cache).fingerprint
    hub.statuses = {"/": 503}
    assert LLM("org/model", download_dir=cache).fingerprint == expected
    with pytest.raises(ValueError, match=r"the Hub did not give .*org/other.*503"):
        LLM("org/other", download_dir=cache)


def test_a_gguf_file_without_the_tree(copy, hub, cache, tmp_path, caplog):
    expected = LLM(converted("llama", tmp_path).rename(copy / "m-Q8_0.gguf")).fingerprint
    for name in ("mtp-m-Q8_0.gguf", "imatrix.gguf", "eagle3-m-Q8_0.gguf"):
        (copy / name).touch()
    (copy / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"lacks the weights file .* org/model:TYPE"):
        LLM("org/model", download_dir=cache / "listed")
    assert LLM("org/model:Q8_0", download_dir=cache / "listed").fingerprint == expected
    assert "No files matched" not in caplog.text

    (copy / "config.json").unlink()
    hub.statuses = LACKING["the API"]
    with pytest.raises(ValueError, match=r"cannot be listed here; name one as org/model/FILE"):
        LLM("org/model:Q8_0", download_dir=cache)
    assert LLM("org/model/m-Q8_0.gguf", download_dir=cache).fingerprint == expected
    hub.statuses, hub.has_siblings = LACKING["the tree"], True
    assert LLM("org/model", download_dir=cache / "by the record").fingerprint == expected


@pytest.mark.parametrize("statuses", [{}, *LACKING.values()], ids=str)
def test_a_gated_model_says_how_to_log_in(hub, cache, statuses):
    hub.statuses = statuses
    with pytest.raises(ValueError, match=r"Cannot access gated repo.*hf auth login.*HF_TOKEN"):
        LLM("org/gated", download_dir=cache)


def test_download_dir_gets_what_is_read_and_nothing_else(copy, cache, monkeypatch):
    edit_json(copy / "model.safetensors.index.json", weight_map={"a": "deleted.safetensors"})
    edit_json(copy / "added_tokens.json", new=261)
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    needed = {x.name for x in copy.iterdir()}
    for name in ("pytorch_model.bin", "modeling.py", "merges.txt"):
        (copy / name).touch()
    expected = LLM(copy).fingerprint
    assert LLM("org/model", download_dir=cache).fingerprint == expected
    assert {x.name for x in cache.glob(f"*/snapshots/{COMMIT}/*")} == needed
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert LLM("org/model", download_dir=cache).fingerprint == expected


def test_a_tokenizer_or_a_draft_model_from_the_hub(tiny, cache):
    LLM(tiny, tokenizer="org/words", download_dir=cache)
    draft = {"model": "org/draft", "num_speculative_tokens": 2}
    LLM(tiny, speculative_config=draft, download_dir=cache)
    assert [x.parts[-4] for x in cache.rglob("*.safetensors")] == ["models--org--draft"]
    assert (cache / f"models--org--words/snapshots/{COMMIT}/tokenizer.json").exists()


def test_tokenizer_revision_chooses_a_commit(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    main, old = (LLM(publish(tiny, tmp_path, x, f"{{{{ '{x}' }}}}")) for x in ("main", "old"))
    assert main.fingerprint != old.fingerprint

    def fingerprint(model, **options):
        return LLM(model, download_dir=tmp_path, **options).fingerprint

    assert fingerprint(tiny, tokenizer="org/model") == main.fingerprint
    assert fingerprint(tiny, tokenizer="org/model", tokenizer_revision="old") == old.fingerprint
    assert fingerprint("org/model", revision="old") == old.fingerprint
    assert fingerprint("org/model", tokenizer_revision="old") == old.fingerprint
    assert fingerprint("org/model", revision="old", tokenizer_revision="main") == main.fingerprint
    with pytest.raises(ValueError, match=r"revision applies to Hub models, but .* is a folder"):
        fingerprint(tiny, tokenizer_revision="old")


def test_only_the_named_gguf_file_is_downloaded(copy, cache, tmp_path, monkeypatch):
    original = converted("llama", tmp_path)
    (copy / "Q4_0").mkdir()
    rewrite(original, copy / "Q4_0" / "tiny-Q4_0.gguf", lambda name: "Q4_0", split_max_tensors=20)
    expected = LLM(rewrite(original, copy / "tiny.Q8_0.gguf", lambda name: "Q8_0")).fingerprint
    for name in ("tiny-UD-Q8_0.gguf", "mmproj-Q8_0.gguf", "tiny-BF16.gguf"):
        (copy / name).touch()

    def downloaded():
        return sorted(x.name for x in cache.glob(f"*/snapshots/{COMMIT}/**/*") if x.is_file())

    for name in ("org/model:q8_0", "org/model/tiny.Q8_0.gguf"):
        assert LLM(name, download_dir=cache, language_model_only=True).fingerprint == expected
    assert downloaded() == ["tiny.Q8_0.gguf"]
    LLM("org/model:Q4_0", download_dir=cache)  # an encoder that is damaged leaves it to text
    parts = [f"tiny-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert downloaded()[:3] == ["mmproj-Q8_0.gguf", *parts]
    with pytest.raises(ValueError, match=r"no GGUF file of the type F16.*tiny-BF16\.gguf"):
        LLM("org/model:F16", download_dir=cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert LLM("org/model:Q8_0", download_dir=cache).fingerprint == expected


@pytest.mark.full
def test_a_hub_model_loads_offline_once_it_is_cached(real):
    code = f"import samebits, sys; print(samebits.LLM({REAL!r}).fingerprint, *sys.modules)"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    fingerprint, *modules = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    ).split()
    assert fingerprint == real.fingerprint
    assert not {"torch", "transformers", "fastapi"} & set(modules)
