"""`samebits run-batch`."""

import json
import subprocess
from contextlib import closing

import pytest
from support.commands import COMMAND, samebits
from support.driving import run
from support.hostile import FAILS_A_STEP, FORMS, POISONED
from support.serving import HI, wait_for

from samebits import SamplingParams
from samebits.batch.lines import Result, read_entries
from samebits.batch.output import Output
from samebits.util.files import open_exclusively


def request(name, url="/v1/completions", **body):
    line = {"custom_id": name, "method": "POST", "url": url, "body": {"max_tokens": 5} | body}
    return json.dumps(line, ensure_ascii=False)


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def texts(path):
    return [x["response"]["body"]["choices"][0]["text"] for x in results(path)]


def test_bad_lines_are_reported_by_number_and_the_rest_run(llm, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_API_KEY", "meant for the server")
    bad = {
        "{oops": "not valid JSON",
        "[1]": "one JSON object",
        "[" * 10**5: "nested too deeply",
        "\udcff": "not UTF-8",
        '{"url": "/v1/completions"}': "custom_id",
        request("url", "/v1/moderations"): "url must be",
        request("stream", prompt="a", stream=True): "cannot stream",
        request("value", prompt="a", top_p=7): "top_p",
        request("model", prompt="a", model="other"): "does not exist",
        request("huge", prompt="a" * 2**24): "longer than the limit",
    }
    lines = [request("first", prompt="é", seed=1), "", *bad]
    lines += [request("last", "/v1/chat/completions", messages=HI, seed=2)]
    (tmp_path / "in").write_text("\n".join(lines), errors="surrogateescape")
    result = samebits("run-batch", tiny, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert result.returncode == 0 and "12 results, of which 10 are errors" in result.stderr
    first, *errors, last = results(tmp_path / "out")
    for number, (found, cause) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert found["error"]["message"].startswith(f"line {number}: ")
        assert cause in found["error"]["message"]
    assert [x["custom_id"] for x in (first, errors[5], last)] == ["first", "url", "last"]
    [completed], [chatted] = (x["response"]["body"]["choices"] for x in (first, last))
    assert completed["text"] == run(llm, "é", SamplingParams(max_tokens=5, seed=1)).outputs[0].text
    [expected] = llm.chat(HI, SamplingParams(max_tokens=5, seed=2))
    assert chatted["message"]["content"].strip() == expected.outputs[0].text.strip()


@pytest.mark.full
def test_a_killed_run_resumes_and_loses_or_repeats_nothing(llm, tiny, tmp_path):
    source, target, count = tmp_path / "in", tmp_path / "out", 700
    lines = (request(str(i), prompt="a", seed=i, logprobs=0) for i in range(count))
    source.write_text("\n".join(lines))
    arguments = ["run-batch", tiny, "-i", source, "-o", target, "--max-num-seqs", "2"]
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL)
    wait_for(lambda: target.exists() and target.read_bytes().count(b"\n") > 3)
    process.kill()
    process.wait()
    assert target.read_bytes().count(b"\n") < count
    target.write_bytes(torn := target.read_bytes()[:-20])

    other = samebits(*arguments, "--quantization", "int8")
    assert other.returncode == 1 and "options that change answers" in other.stderr
    assert samebits(*arguments).returncode == 0
    assert target.read_bytes().startswith(torn[: torn.rindex(b"\n")])
    assert [x["custom_id"] for x in results(target)] == list(map(str, range(count)))
    params = [SamplingParams(max_tokens=5, seed=i) for i in range(count)]
    assert texts(target) == [x.outputs[0].text for x in llm.generate(["a"] * count, params)]
    finished = target.read_bytes()
    assert samebits(*arguments).returncode == 0 and target.read_bytes() == finished


def test_a_result_cut_at_any_byte_is_done_again(tmp_path):
    (source := tmp_path / "in").write_text("x\ny\n")
    first, second = (Result(entry).line() for entry in read_entries(source))
    for cut in range(1, len(second)):
        (tmp_path / "out").write_bytes(first + second[:cut])
        with closing(Output(tmp_path / "out")) as output:
            assert [entry.line for entry, _ in output.finished(read_entries(source))] == [1]
        assert (tmp_path / "out").read_bytes() == first


@pytest.mark.parametrize("other", ["notes", '{"id": "batch_req_0_0123456789abcdef"}\n', None])
@pytest.mark.full
def test_an_unrelated_file_is_left_alone(tiny, tmp_path, other):
    (source := tmp_path / "in").write_text(request("a", prompt="a"))
    target = tmp_path / "out" if other else source
    target.write_text(before := other or source.read_text())
    result = samebits("run-batch", tiny, "-i", source, "-o", target)
    assert result.returncode == 1 and "is not a result for this input" in result.stderr
    assert target.read_text() == before


def test_two_runs_cannot_share_an_output(tmp_path):
    with open_exclusively(tmp_path / "out"), pytest.raises(ValueError, match="another run"):
        open_exclusively(tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\t\n\n", "\n\ufeff"])
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, ending):
    lines = [request(str(i), prompt="é\u2028😀") for i in range(3)]
    (tmp_path / "clean").write_text("\n".join(lines) + "\n")
    (tmp_path / "saved").write_bytes(ending.join(lines).encode(encoding))
    clean, saved = (
        [(x.id, x.body) for x in read_entries(tmp_path / name)] for name in ("clean", "saved")
    )
    assert saved == clean and [body["prompt"] for _, body in saved] == ["é\u2028😀"] * 3


@pytest.mark.parametrize(
    ("encoding", "bad"), [("utf-8", b"\xe9"), ("utf-8", b"\xf0\x9f"), ("utf-16-le", b"\x3d\xd8")]
)
def test_bytes_that_do_not_decode_cost_only_their_line(tmp_path, encoding, bad):
    lines = [request(str(i), prompt=text) for i, text in enumerate(["\ufffd \\xe9", "@", "c"])]
    data = "\n".join(lines).encode(encoding).replace("@".encode(encoding), bad)
    (tmp_path / "in").write_bytes(data)
    first, second, third = read_entries(tmp_path / "in")
    assert (first.body["prompt"], third.body["prompt"]) == ("\ufffd \\xe9", "c")
    assert "not UTF-8" in second.problem


LINES = [
    {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "é", "max_tokens": 4}},
    {"custom_id": "b", "url": "/v1/chat/completions", "body": {"messages": HI}},
]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (json.dumps(LINES), [1, 1]),
        ("\n" + json.dumps(LINES, indent=1) + "\n", [3, 11]),
        ("\n".join(json.dumps(line, indent=1) for line in LINES), [1, 9]),
        ("\n".join(map(json.dumps, LINES)).replace("/v1", ""), [1, 2]),
    ],
    ids=["array", "indented array", "indented objects", "Azure"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_other_shapes_of_file_hold_the_same_requests(tmp_path, text, lines, encoding):
    (tmp_path / "in").write_text(text, encoding)
    entries = list(read_entries(tmp_path / "in"))
    assert [{"custom_id": x.custom_id, "url": x.url, "body": x.body} for x in entries] == LINES
    assert [x.line for x in entries] == lines


def test_a_broken_array_is_refused_but_an_odd_first_line_is_only_a_bad_line(tmp_path):
    (tmp_path / "in").write_text(json.dumps(LINES, indent=1).replace("}\n]", "},\n]"))
    with pytest.raises(ValueError, match=r"not valid JSON: .* line 22"):
        list(read_entries(tmp_path / "in"))
    (tmp_path / "in").write_text("[1, 2]\n" + request("a", prompt="a"))
    assert [x.problem for x in read_entries(tmp_path / "in")] == [
        "it must be one JSON object",
        None,
    ]


@pytest.mark.full
def test_a_line_that_fails_the_engine_fails_alone(llm, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", POISONED["PYTHONPATH"])
    fine = request("fine", prompt="a", seed=1, max_tokens="300", ignore_eos=True)
    hostile = request("schema", prompt="a", structured_outputs=FORMS["references"])
    (tmp_path / "in").write_text(
        "\n".join([fine, request("bug", prompt=FAILS_A_STEP), hostile, fine])
    )
    result = samebits("run-batch", tiny, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert result.returncode == 0 and "leaked" not in result.stderr
    first, bug, schema, last = (x["response"] for x in results(tmp_path / "out"))
    assert (bug["status_code"], schema["status_code"]) == (500, 400)
    expected = run(llm, "a", SamplingParams(seed=1, max_tokens=300, ignore_eos=True))
    assert {x["body"]["choices"][0]["text"] for x in (first, last)} == {expected.outputs[0].text}


@pytest.mark.full
def test_a_resumed_run_draws_the_seeds_of_a_whole_one(tiny, tmp_path):
    (tmp_path / "in").write_text("\n".join([request("same", prompt="a")] * 6))
    command = ["run-batch", tiny, "--seed", 5, "-i", tmp_path / "in", "-o", tmp_path / "out"]
    samebits(*command)
    whole, written = texts(tmp_path / "out"), (tmp_path / "out").read_text()
    (tmp_path / "out").write_text("".join(written.splitlines(keepends=True)[:3]))
    samebits(*command)
    assert texts(tmp_path / "out") == whole and len(set(whole)) == 6
