"""Command lines and --config files as vLLM's users write them."""

import argparse
import shlex
import subprocess
import sys

import pytest
from support.commands import samebits
from support.driving import greedy
from support.serving import Server

from samebits import LLM, EngineArgs
from samebits.cli import app
from samebits.cli.flags import engine_config
from samebits.cli.spellings import plain_arguments
from samebits.config import EngineConfig, SpeculativeConfig
from samebits.server.options import ServerOptions

NGRAM = SpeculativeConfig(method="ngram", num_speculative_tokens=3)
CONFIG = """# a deployment
model: org/name
port: 6379
api-key: 0123
served_model_name: [a, 1.10]
max-model-len: 8k
data-parallel-size: 1
trust-remote-code: yes
enable-prefix-caching: false
quantization: null
uvicorn-log-level: "info"
hf-overrides: {rope_theta: 1e6}
speculative-config:
  method: ngram
  num_speculative_tokens: 3
"""


def parse(line):
    words = plain_arguments(app, shlex.split(line))
    return app.parse_args(words, exit_on_error=False, print_error=False)[1].arguments


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "c.yaml"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("-tp 1 -pp=1 --data_parallel_size 1 --enforce-eager --no-trust-remote-code", {}),
        ("--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3", {}),
        ("-O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 4 --no-enable-lora", {}),
        ("--max-model-len -1 --load-format safetensors --kv-cache-dtype float16", {}),
        ("--quantization None --speculative-config none --num-blocks null", {}),
        ("--max-model-len 8k", {"max_model_len": 8000}),
        ("--max_model_len=8K", {"max_model_len": 8192}),
        ("--max-num-batched-tokens 32.3k", {"max_num_batched_tokens": 32300}),
        ("--kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2 * 1024**3}),
        ("--num-gpu-blocks-override 9 -q int8", {"num_blocks": 9, "quantization": "int8"}),
        ("--seed -3 --dtype half --seed 4", {"seed": 4, "dtype": "half"}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--enable-prefix-caching=false", {"enable_prefix_caching": False}),
        ("""--hf-overrides '{"a": {"b": [1, "2"]}}'""", {"hf_overrides": {"a": {"b": [1, "2"]}}}),
        ("--hf-overrides.a.b 4.0 --hf-overrides.c=x", {"hf_overrides": {"a": {"b": 4}, "c": "x"}}),
        ("--spec-method ngram --spec-tokens 3", {"speculative_config": NGRAM}),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": "3", "enforce_eager": true}'""",
            {"speculative_config": NGRAM},
        ),
        (
            "--speculative-config.method ngram --speculative-config.num-speculative-tokens 3",
            {"speculative_config": NGRAM},
        ),
    ],
)
def test_engine_flags(flags, options):
    assert engine_config(parse(f"serve m {flags}").get("engine")) == EngineConfig(**options)


@pytest.mark.parametrize(
    "line",
    [
        "serve --port 1 m",
        "serve --enforce-eager m",
        "serve -tp 1 --model m",
        "run-batch -i a -ob --model=m",
        "generate --model m hello",
        "chat --model m",
        "bench --model m --batch 1 2",
        "verify --model m",
    ],
)
def test_the_model_may_come_anywhere(line):
    assert parse(line)["model"] == (("m",) if line.startswith("serve") else "m")


@pytest.mark.parametrize("names", ["a b", """'["a", "b"]'""", "a --served-model-name b"])
def test_lists(names):
    server = parse(f"serve m --served-model-name {names} --allowed-origins '[\"*\"]'")["server"]
    assert server == ServerOptions(served_model_name=["a", "b"], allowed_origins=["*"])


def test_generate_keeps_its_seed_and_its_literal_texts():
    given = parse("generate m --seed 3 --stop '[\"a\"]' --stop=-tp --stop-token-ids '[1, 2]' -- -q")
    assert (given["prompt"], given["sampling"].seed, given.get("engine")) == ("-q", 3, None)
    assert (given["sampling"].stop, given["sampling"].stop_token_ids) == (['["a"]', "-tp"], [1, 2])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_config_file_gives_way_to_the_command_line(config, encoding, newline):
    config.write_text(CONFIG, encoding, newline=newline)
    given = parse("serve --config c.yaml")
    assert given["model"] == ("org/name",)
    assert given["server"] == ServerOptions(
        port=6379, api_key=["0123"], served_model_name=["a", "1.10"]
    )
    assert engine_config(given["engine"]) == EngineConfig(
        max_model_len=8000,
        enable_prefix_caching=False,
        speculative_config=NGRAM,
        hf_overrides={"rope_theta": 1e6},
    )
    given = parse("serve m --port 1 --config c.yaml --api-key k --enable-prefix-caching")
    assert (given["model"], given["server"].port, given["server"].api_key) == (("m",), 1, ["k"])
    assert given["engine"].enable_prefix_caching and given["engine"].max_model_len == 8000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: [1", "c.yaml is not valid YAML"),
        ("--port 1", "c.yaml must hold a flag on each line"),
        ("api-key:", "c.yaml has no value for api-key"),
        ("port: [1, 2]", "port must be one value"),
        ("enforce-eager: maybe", "enforce-eager must be true or false"),
        ("data-parallel-size: 2", "--data-parallel-size is not supported"),
    ],
)
def test_a_bad_config_file_is_explained(config, text, message):
    config.write_text(text)
    with pytest.raises(ValueError, match=message):
        parse("serve m --config c.yaml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --model other", "the model is given twice"),
        ("serve m --max-model-len --enforce-eager", "--max-model-len needs a value"),
        ("serve m --max-num-seq 1", "did you mean --max-num-seqs"),
        ("serve m --prot 1", "option --prot; did you mean --port"),
        ("serve --modle m", "did you mean --model"),
        ("serve m --max-model 1", "did you mean --max-model-len"),
        ("serve m -c 4096", "option -c; did you mean --max-model-len"),
        ("serve -m m.gguf --ctx-size 9 -ngl 99", "(?s)--model.*--max-model-len.*-ngl.*--device"),
        ("serve m --jinja", "needs no option for that"),
        ("serve m --keepalive 5m", "did you mean --unload-after"),
        ("chat m --temp 1", "did you mean --temperature"),
        ("serve m --temp 1", "did you mean --override-generation-config"),
        ("run m", "`samebits chat MODEL` talks"),
        ("serve m --config none.yaml", "cannot read none.yaml"),
        ("serve m --num-blocks 1 --num-gpu-blocks-override 2", "num_blocks is given twice"),
    ],
)
def test_a_bad_command_line_is_explained(line, message):
    with pytest.raises(ValueError, match=message):
        parse(line)


def test_all_that_is_refused_is_named_at_once():
    flags = ["-dp", 2, "--enable-prompt-embeds", "-q", "bitsandbytes", "--grpc"]
    result = samebits("serve", "m", "--enforce-eager", *flags)
    *lines, last = result.stderr.removeprefix("error: ").splitlines()
    named = ["--data-parallel-size", "--enable-prompt-embeds", "--quantization", "--grpc"]
    assert result.returncode == 1 and [line.split()[0] for line in lines] == named
    assert "serve --help" in last and "did you mean" not in result.stderr


@pytest.mark.full
def test_a_server_starts_from_a_config_file(tiny, config):
    config.write_text("max-model-len: 0.1k\nenforce-eager: true\n")
    with Server(tiny, "--config", config, "-tp", 1) as server, LLM(tiny) as llm:
        assert server.json("/v1/models")["data"][0]["max_model_len"] == 100
        [expected] = llm.generate("hi", greedy(5))[0].outputs
        assert server.complete("hi", max_tokens=5, ignore_eos=True).choices[0].text == expected.text
        assert "--enforce-eager has no effect" in server.log


def test_help_waits_for_no_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "samebits", "--help"]
    imported = set(subprocess.run(command, capture_output=True, text=True).stderr.split())
    assert "cyclopts" in imported
    assert not {"numpy", "pydantic", "yaml", "jinja2", "fastapi"} & imported
    assert "--max-model-len" in samebits("serve", "-tp", 2, "--help=all").stdout


@pytest.mark.parametrize("name", ["pack_weights", "map_weights"])
def test_a_switch_whose_default_is_neither_on_nor_off(name):
    flag = name.replace("_", "-")
    for words, value in ((f"--{flag} m", True), (f"m --no-{flag}", False), ("m --port 1", None)):
        assert getattr(engine_config(parse(f"serve {words}").get("engine")), name) is value
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    assert getattr(parser.parse_args([f"--no-{flag}"]), name) is False
