"""What a batch does with an output that already holds results."""

import os
import shutil
import threading
from contextlib import closing
from datetime import datetime

import pytest
from support.batches import audit_file, keep_first, line, read_lines, run_file, write_lines
from support.serving import HI
from support.training import write_adapter

from samebits.batch import resume, run
from samebits.batch.output import Output

SCORED = {"prompt": "a", "max_tokens": 4, "logprobs": 0}


def choices(results):
    return [x["response"]["body"]["choices"] for x in results]


@pytest.mark.full
def test_a_finished_output_is_no_result_of_another_model(tiny, folders, tmp_path):
    write_lines(tmp_path / "in", [line("a", **SCORED)])
    written = run_file(tiny, tmp_path)
    with pytest.raises(ValueError, match=r"begun with another model.*line 1 of the input"):
        run_file(folders["stranger"], tmp_path)
    with pytest.raises(ValueError, match="neither a folder nor a Hub id"):
        run_file(tmp_path / "no" / "such" / "model", tmp_path)
    assert read_lines(tmp_path / "out") == written


@pytest.mark.full
def test_an_overwritten_adapter_is_noticed_though_the_last_result_is_the_base_models(
    tiny, tmp_path
):
    names = ["tuned", None, "tuned"]
    write_lines(tmp_path / "in", [line(str(i), model=x, **SCORED) for i, x in enumerate(names)])
    adapters = [f"tuned={write_adapter(tmp_path / 'adapter', tiny).lora_path}"]
    run_file(tiny, tmp_path, lora_modules=adapters)
    assert audit_file(tiny, tmp_path, lora_modules=adapters)[0]["true"] == 3
    keep_first(tmp_path, 2)
    write_adapter(tmp_path / "adapter", tiny, seed=1)
    with pytest.raises(ValueError, match="line 1 of the input now gets another"):
        run_file(tiny, tmp_path, lora_modules=adapters)


@pytest.mark.full
def test_an_upgrade_of_llguidance_strands_nothing(tiny, tmp_path, monkeypatch, caplog):
    write_lines(tmp_path / "in", [line(str(i), seed=i, **SCORED) for i in range(12)])
    whole = run_file(tiny, tmp_path)
    keep_first(tmp_path, 9)
    (tmp_path / "sitecustomize.py").write_text("import llguidance; llguidance.__version__ = '1.99'")
    monkeypatch.syspath_prepend(tmp_path)  # for the engine's process
    monkeypatch.setattr("llguidance.__version__", "1.99")
    monkeypatch.setattr(resume, "MAX_SAMPLES", 3)
    checked, claim = [], resume.Claim
    monkeypatch.setattr(
        resume, "Claim", lambda x, *rest: (checked.append(x.line), claim(x, *rest))[1]
    )

    resumed = run_file(tiny, tmp_path)
    assert choices(resumed) == choices(whole) and checked == [1, 4, 7]
    assert len({x["response"]["body"]["system_fingerprint"] for x in resumed}) == 2
    assert audit_file(tiny, tmp_path) == ({"true": 12, "tokens": 48}, [])


@pytest.mark.full
def test_another_engine_seed_is_refused(tiny, tmp_path):
    write_lines(tmp_path / "in", [line(str(i), **SCORED) for i in range(2)])
    run_file(tiny, tmp_path, seed=1)
    keep_first(tmp_path, 1)
    for seed in (2, None):
        with pytest.raises(ValueError, match="was begun with --seed 1"):
            run_file(tiny, tmp_path, seed=seed)


@pytest.mark.full
def test_failed_lines_run_again_and_get_keys_of_their_own(tiny, tmp_path):
    names = ["small", None, "small", "large", None]
    write_lines(tmp_path / "in", [line(str(i), model=x, **SCORED) for i, x in enumerate(names)])
    first = run_file(tiny, tmp_path, seed=1)
    assert [bool(x["error"]) for x in first] == [True, False, True, True, False]
    keep_first(tmp_path, 4)
    (tmp_path / "out").chmod(0o600)

    second = run_file(tiny, tmp_path, ["small"], seed=1)
    assert [bool(x["error"]) for x in second] == [False, False, False, True, False]
    assert second[1] == first[1] and [x["id"] for x in second] == [x["id"] for x in first]
    assert len({own[0]["noise_key"] for own in choices(x for x in second if not x["error"])}) == 4
    assert {x.name for x in tmp_path.iterdir()} == {"in", "out"}
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
    assert audit_file(tiny, tmp_path) == ({"true": 4, "tokens": 16, "errors": 1}, [])


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_kill_among_the_second_tries_loses_nothing(tmp_path, is_removed):
    old = [b'{"id": "%d", "old"}\n' % i for i in range(4)]
    (target := tmp_path / "out").write_bytes(b"".join(old))
    killed = tmp_path / "killed"
    with closing(Output(target)) as output, output.revising() as replace_line:
        replace_line(0, old[0])
        replace_line(1, new := old[1].replace(b"old", b"new"))
        shutil.copytree(tmp_path, killed, ignore=lambda *_: ["killed"])
    with (killed / ".out.revised").open("ab") as draft:
        draft.write(old[2][:9])
    if is_removed:
        (killed / "out").unlink()
    Output(killed / "out").close()
    assert target.read_bytes() == b"".join([old[0], new, *old[2:]])
    assert (killed / "out").read_bytes() == (b"" if is_removed else target.read_bytes())
    assert [x.name for x in killed.iterdir()] == ["out"]


@pytest.mark.full
def test_a_batch_keeps_its_date(copy, tmp_path, monkeypatch):
    class LongAgo(datetime):
        now = staticmethod(lambda: datetime(2001, 2, 3))

    (copy / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}")
    body = {"messages": HI, "max_tokens": 3, "seed": 1, "return_token_ids": True}
    write_lines(tmp_path / "in", [line(x, "chat/completions", **body) for x in "ab"])
    with monkeypatch.context() as patch:
        patch.setattr(run, "datetime", LongAgo)
        whole = run_file(copy, tmp_path)
    assert whole[0]["run"]["time"] == "2001-02-03T00:00:00"
    keep_first(tmp_path, 1)
    assert choices(run_file(copy, tmp_path)) == choices(whole)
    assert audit_file(copy, tmp_path) == ({"true": 2, "tokens": 6}, [])


@pytest.mark.full
def test_a_pipe_resumes_under_an_engine_seed(tiny, tmp_path):
    text = write_lines(tmp_path / "in", [line(str(i), **SCORED) for i in range(3)]).read_text()
    whole = run_file(tiny, tmp_path, seed=1)
    keep_first(tmp_path, 1)
    (tmp_path / "in").unlink()
    os.mkfifo(tmp_path / "in")
    threading.Thread(target=(tmp_path / "in").write_text, args=[text], daemon=True).start()
    assert choices(run_file(tiny, tmp_path, seed=1)) == choices(whole)
