"""The manual's examples run, and its links and option tables are whole."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from support.checkpoints import REAL
from support.marks import full_except
from support.serving import Server

from samebits import PoolingParams, SamplingParams
from samebits.cli import app
from samebits.cli.spellings import plain_arguments
from samebits.config import EngineConfig, SpeculativeConfig
from samebits.server.hosting.options import HostingOptions
from samebits.server.options import ServerOptions

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def url():
    with Server(REAL, "--served-model-name", REAL) as server:
        yield server.url


@pytest.mark.parametrize("page", full_except(PAGES, PAGES[0]), ids=lambda page: page.name)
def test_examples(page, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    text, names = page.read_text().replace("http://127.0.0.1:8000", url), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            result = subprocess.run(["sh", "-ec", code], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
        elif language == "yaml":
            Path("models.yaml").write_text(code)
        elif language == "console":
            for line in re.findall(r"^samebits (.*)", code.replace("\\\n", ""), re.M):
                words = plain_arguments(app, shlex.split(line, comments=True))
                app.parse_args(words, exit_on_error=False)


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower().replace("-", " ")


@pytest.mark.parametrize(
    "kind",
    [EngineConfig, SpeculativeConfig, SamplingParams, PoolingParams, ServerOptions, HostingOptions],
)
def test_every_option_is_listed(kind):
    text = (ROOT / "docs/options.md").read_text().replace("`--", "`").replace("-", "_")
    assert not [field.name for field in fields(kind) if f"| `{field.name}`" not in text]
