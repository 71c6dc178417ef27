import json
import signal
import subprocess
from unittest import mock

import pytest
from support.checkpoints import edit_json, write_parrot
from support.commands import COMMAND, samebits
from support.driving import greedy, run

from samebits import LLM
from samebits.tools.bench import decode_rate


def test_generate_applies_the_template_unless_raw(llm, tiny):
    flags = ["--temperature", 0, "--max-tokens", 9, "--logit-bias", '{"70": 2}', "--block-size", 4]
    params = greedy(9, logit_bias={70: 2}, allowed_token_ids=[69, 70, 71, 72])
    flags += [word for token in params.allowed_token_ids for word in ("--allowed-token-ids", token)]
    chatted, raw = (
        samebits("generate", tiny, "hi", *flags),
        samebits("generate", tiny, "hi", "--raw", *flags),
    )
    assert (
        chatted.stdout
        == llm.chat([{"role": "user", "content": "hi"}], params)[0].outputs[0].text + "\n"
    )
    assert raw.stdout == run(llm, "hi", params).outputs[0].text + "\n" != chatted.stdout
    assert "tokens/s" in raw.stderr


def test_flags_that_are_not_given_follow_the_checkpoint(copy):
    edit_json(copy / "generation_config.json", max_new_tokens=3)
    assert "[3 tokens" in samebits("generate", copy, "hi", "--ignore-eos").stderr


def test_chat_remembers_until_cleared_and_survives_a_bad_turn(tmp_path):
    [newline] = LLM(write_parrot(tmp_path, [])).engine.intake.tokenizer.encode("\n")
    write_parrot(tmp_path, [[newline, "Hello", " there"]])
    typed = "a" * 50 + "\n" + "b" * 50 + "\n/clear\n" + "c" * 50 + "\n"
    result = samebits("chat", tmp_path, "--temperature", 0, "--max-model-len", 100, typed=typed)
    assert result.returncode == 0 and result.stdout.count("Hello there") == 2
    assert result.stderr.count("maximum context length is 100") == 1


def test_text_that_the_locale_lacks_is_escaped(tmp_path, monkeypatch):
    [newline] = LLM(write_parrot(tmp_path, [])).engine.intake.tokenizer.encode("\n")
    write_parrot(tmp_path, [[newline, "5 €"]])
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert samebits("generate", tmp_path, "hi", "--temperature", 0).stdout == "5 \\u20ac\n"


def test_bench_reports_each_rate(tiny):
    rates = json.loads(samebits("bench", tiny, "--prompt-tokens", 100, "--json").stdout)
    assert list(rates) == ["prefill", "decode 1", "decode 4", "decode 16"]
    assert min(rates.values()) > 0


@pytest.mark.parametrize(("method", "temperature"), [("none", 0), ("ngram", 1)])
def test_bench_gives_a_drafter_no_greedy_loop_to_guess(tiny, method, temperature):
    llm = LLM(tiny, speculative_config={"method": method})
    with mock.patch.object(llm.engine, "add_request", wraps=llm.engine.add_request) as add:
        assert decode_rate(llm, 2, 8, 5) > 0
    assert [call.args[2].temperature for call in add.call_args_list] == [temperature] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{}", ""], "the prompt is empty"),
        (["{}", "hi", "--temperature", "nan"], "temperature: Input should be a finite number"),
        (["{}", "hi", "--block-size", "3"], "block_size must be"),
        (["{}/no/such/folder", "hi"], "neither a folder nor a Hub id"),
    ],
)
def test_errors_are_one_line_with_no_traceback(tiny, arguments, message):
    result = samebits("generate", *(word.format(tiny) for word in arguments))
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_ctrl_c_leaves_quietly(tmp_path):
    arguments = [
        "generate",
        write_parrot(tmp_path, [["x", "y", "x"]]),
        "x",
        "--raw",
        "--n",
        "64",
        "--max-tokens",
        "4000",
    ]
    process = subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate()[1] and process.returncode == 130
