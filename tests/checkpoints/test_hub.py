"""Downloads, from a Hub of our own on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from support.checkpoints import edit_json, publish
from support.gguf_files import converted, rewrite

from samebits import LLM
from samebits.checkpoints.files import Files

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Every repository holds the server's folder. `org/gated` lists its files and gives none."""

    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if "/tree/" in path:
            files = [x.relative_to(folder) for x in folder.rglob("*") if x.is_file()]
            listed = [{"type": "file", "path": str(x), "size": 1, "oid": COMMIT} for x in files]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "org/model", "sha": COMMIT}).encode()
        elif path.startswith("/org/gated/"):
            status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
        else:
            body = (folder / path.partition(f"{COMMIT}/")[2]).read_bytes()
        self.send_response(status)
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(copy, tmp_path, monkeypatch):
    """A download_dir, while the Hub serves `copy`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, url = copy, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield tmp_path / "cache"
        server.shutdown()


def test_a_gated_model_says_how_to_log_in(cache):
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


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_download_shows_one_bar_and_only_on_a_terminal(cache, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    Files("org/model", download_dir=cache).fetch("model.safetensors")
    drawn = capsys.readouterr().err
    titles = {frame.partition(":")[0] for frame in drawn.split("\r") if frame.strip()}
    assert titles == ({"Downloading"} if is_terminal else set()) and "\n" not in drawn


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
        assert LLM(name, download_dir=cache).fingerprint == expected
    assert downloaded() == ["tiny.Q8_0.gguf"]
    LLM("org/model:Q4_0", download_dir=cache)
    assert downloaded()[:2] == [f"tiny-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    with pytest.raises(ValueError, match=r"no GGUF file of the type F16.*tiny-BF16\.gguf"):
        LLM("org/model:F16", download_dir=cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert LLM("org/model:Q8_0", download_dir=cache).fingerprint == expected
