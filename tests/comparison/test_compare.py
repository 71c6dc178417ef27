"""Comparisons of tiny models, against what `LLM` gives for each side."""

import gc
import json
import math
import shutil
import weakref

import pytest
from support.batches import line, write_lines
from support.checkpoints import write_model, write_parrot
from support.commands import in_process
from support.driving import greedy, run

from samebits import LLM, compare
from samebits.comparison import side

QUIET = {"use_tqdm": False}
PROMPTS = [f"Item {i} is" for i in range(6)]
MARKUP = '</td><img src=x onerror="document.title=1"><script>document.title=2</script>\x1b[2J'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("samebits.comparison.run.cache_folder", lambda: tmp_path / "cache")


def items(prompts=PROMPTS, **body):
    body = {"max_tokens": 6, "ignore_eos": True} | body
    return [line(str(i), prompt=prompt, **body) for i, prompt in enumerate(prompts)]


def texts(comparison, index):
    return [[sample.texts[index] for sample in item.samples] for item in comparison.results]


def test_the_first_differing_token_its_margins_and_the_kl(tiny):
    found = compare(tiny, items(temperature=0), against_quantization="int4", **QUIET)
    sides = [LLM(tiny, max_logprobs=-1, quantization=x) for x in (None, "int4")]
    assert found.fingerprints == tuple(llm.fingerprint for llm in sides)
    assert found.fingerprint_differences == ["quantization"] and found.changed > 0
    for prompt, item in zip(PROMPTS, found.results, strict=True):
        a, b = (llm.generate(prompt, greedy(6, logprobs=-1), **QUIET)[0] for llm in sides)
        [sample], [ours], [theirs] = item.samples, a.outputs, b.outputs
        assert sample.texts == (ours.text, theirs.text)
        if parted := sample.first_difference:
            at = parted["token"]
            own, other = ours.token_ids[at], theirs.token_ids[at]
            assert ours.token_ids[:at] == theirs.token_ids[:at] and own != other
            entries = ours.logprobs[at], theirs.logprobs[at]
            assert parted["a"]["margin"] == entries[0][own].logprob - entries[0][other].logprob
            assert parted["b"]["margin"] == entries[1][other].logprob - entries[1][own].logprob
        forced = run(sides[1], a.prompt_token_ids + ours.token_ids, greedy(1, prompt_logprobs=-1))
        for kl, p, q in zip(item.kl, ours.logprobs, forced.prompt_logprobs[-6:], strict=True):
            whole = sum(math.exp(p[x].logprob) * (p[x].logprob - q[x].logprob) for x in p)
            assert 0.7 * whole < kl < whole + 1e-6  # a lower bound


def test_sides_share_their_noise_and_items_do_not(tmp_path):
    """This model ignores its prompt, so only the noise decides an answer."""
    model = write_parrot(tmp_path / "model", [["a", "b"]])
    hot = {"temperature": 1000}
    longer = items([f"A longer item {i}" for i in range(3)], **hot)[::-1]
    found = compare(model, items(["same"] * 3, **hot), against_input=longer, samples=4, **QUIET)
    assert texts(found, 0) == texts(found, 1) and found.changed == 0
    assert len({text for item in texts(found, 0) for text in item}) == 12
    reseeded = compare(model, longer, against_input=longer, seed=1, **QUIET)
    assert not {x for [x] in texts(reseeded, 0)} & {x for item in texts(found, 0) for x in item}


def test_one_model_is_loaded_at_a_time_and_a_stopped_run_resumes(tiny, folders, monkeypatch):
    given = {"against": folders["stranger"], "samples": 2, "max_num_seqs": 2} | QUIET
    expected = compare(tiny, items(), **given).as_json()
    start, describe, backends, answered = side.start_engine, side.describe_request, [], []

    def start_alone(*arguments):
        gc.collect()
        assert not any(backend() for backend in backends[-1:] if len(backends) % 2)
        engine = start(*arguments)
        backends.append(weakref.ref(engine.parts.executor.runner.model))
        return engine

    def stop_once(*arguments):
        answered.append(1)
        if len(answered) == 9:
            raise KeyboardInterrupt
        return describe(*arguments)

    monkeypatch.setattr(side, "start_engine", start_alone)
    monkeypatch.setattr(side, "describe_request", stop_once)
    with pytest.raises(KeyboardInterrupt):
        compare(tiny, items(), **given)
    assert compare(tiny, items(), **given).as_json() == expected and len(answered) == 12 + 1


def test_kept_answers_serve_only_the_same_request_and_model(tiny, tmp_path):
    given = {"against_quantization": "int8"} | QUIET
    compare(tiny, items(), progress_file=tmp_path / "kept", **given)
    for model, lines in [(tiny, items(top_k=3)), (write_model(tmp_path / "m", seed=4), items())]:
        found = compare(model, lines, progress_file=tmp_path / "kept", **given)
        assert found.as_json() == compare(model, lines, **given).as_json()


def test_other_vocabularies_have_no_kl_and_a_failed_item_is_named(tiny, tmp_path):
    other = write_parrot(tmp_path / "other", [["@", "added"]])
    lines = [*items(), line("long", prompt=[5] * 100_000)]
    found = compare(tiny, lines, against=other, **QUIET).as_json()
    assert (found["items"], found["changed"], found["errors"], found["kl"]) == (7, 6, 1, None)
    assert "context length" in found["results"][-1]["errors"][0]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Arguments under which B loses 11 items and wins one."""
    folder = tmp_path_factory.mktemp("scored")
    model = write_parrot(folder / "model", [["@good", "yes"], ["@bad", MARKUP]])
    for name, losing in (("a", {0}), ("b", range(1, 12))):
        lines = [
            line(f"<i>{i}", prompt="@bad" if i in losing else "@good", temperature=0)
            | {"expected": "yes"}
            for i in range(14)
        ]
        write_lines(folder / name, lines)
    return "compare", model, "-i", folder / "a", "--against-input", folder / "b"


def test_the_command_says_what_was_won_and_lost(scored):
    status, printed = in_process(*scored, "--fail-if-worse")
    assert status == 1 and "B is worse, by more than noise" in printed and "\x1b" not in printed
    found = json.loads(in_process(*scored, "--json")[1])
    assert [found[key] for key in ("items", "changed", "won", "lost")] == [14, 12, 1, 11]
    assert (found["score"]["a"], found["score"]["b"]) == (13 / 14, 3 / 14)
    swapped = (*scored[:3], scored[5], scored[4], scored[3])
    assert in_process(*swapped, "--fail-if-worse")[0] == 0


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs chromium")
def test_the_page_in_a_browser(scored, tmp_path):
    from playwright.sync_api import sync_playwright

    in_process(*scored, "--html", tmp_path / "page.html")
    with sync_playwright() as playwright:
        no_hosts = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=no_hosts
        )
        page, fetched = browser.new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url := (tmp_path / "page.html").as_uri())
        assert fetched == [url] and page.title() == "samebits compare"
        assert page.locator("details img, details i, script").count() == 0
        assert (
            page.eval_on_selector_all("img", "all => all.map(x => x.naturalWidth > 0)")
            == [True] * 3
        )
        a, b = page.locator("details").first.locator(".answer").all()
        assert (a.text_content(), b.text_content()) == ("yes", MARKUP)
        assert a.bounding_box()["y"] == b.bounding_box()["y"]
        last = page.locator("details").last
        assert not last.locator("table").is_visible()
        last.locator("summary").click()
        assert last.locator("table").is_visible()


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (items(), {"against_quantization": None}, "something to compare against"),
        (items() * 2, {}, "lines 1 and 7 of the items have the same custom_id"),
        (items(), {"against_input": items()[1:]}, "'0' is in only one"),
        (items(temperature="hot"), {}, "line 1 of the items: .*temperature"),
        ([line("a", "embeddings", input="a")], {}, "generates nothing"),
        ([], {}, "no requests"),
        (items(), {"samples": 0}, "samples"),
        (items(), {"against": "/absent"}, "absent"),
        (items(), {"score": "choice"}, "no line has `expected`"),
    ],
)
def test_bad_input_is_refused_before_any_load(tiny, monkeypatch, lines, options, message):
    monkeypatch.delattr(side, "start_engine")
    with pytest.raises(ValueError, match=message):
        compare(tiny, lines, **{"against_quantization": "int8"} | options)
