"""What `LLM(record=...)` keeps, and how steps become episodes."""

import random
import sqlite3
import string

import pytest
from support.agents import user
from support.commands import in_process
from support.driving import answer, chosen_logprobs, greedy, ids, run
from support.records import as_json, episodes, say, steps_of, stored_bytes, tool_loop
from support.training import write_adapter, write_trained

from samebits import LLM, SamplingParams
from samebits.journal.database import FILE_NAME


def words(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=length))


def test_a_step_has_the_bits_that_logprobs_give_and_changes_no_answer(model, record, recording):
    params = SamplingParams(n=2, max_tokens=6, seed=3, ignore_eos=True)
    output, plain = run(recording, "Hello", params), LLM(model)
    assert answer(output) == answer(run(plain, "Hello", params))
    assert output.fingerprint == plain.fingerprint
    params.logprobs = 0
    [step] = steps_of(record, *episodes(record))
    for recorded, choice in zip(step["answers"], run(plain, "Hello", params).outputs, strict=True):
        assert (recorded["token_ids"], recorded["text"]) == (choice.token_ids, choice.text)
        assert recorded["logprobs"] == chosen_logprobs(choice.logprobs, choice.token_ids)
    assert (step["seed"], step["noise_key"]) == (3, output.noise_key)
    assert step["prompt_token_ids"] == output.prompt_token_ids
    assert step["setup"]["fingerprint"] == output.fingerprint
    assert 0 < step["first_token_seconds"] < step["seconds"]


def test_only_the_owner_can_read_it(record, recording):
    say(recording, user("a"))
    modes = {path.stat().st_mode & 0o777 for path in record.iterdir()}
    assert (record.stat().st_mode & 0o777, modes) == (0o700, {0o600})


def test_turns_join_their_episode_and_branches_show(record, recording):
    first, other = say(recording, user("a")), say(recording, user("a"))
    second = say(recording, first + user("b"))
    say(recording, other + user("b"))
    say(recording, second + user("c"))
    say(recording, first + user("instead"))
    say(recording, [{"role": "system", "content": "New."}, *first, *user("b")])
    found = episodes(record)
    assert [(x["steps"], x["branches"]) for x in found] == [(4, 2), (2, 1), (1, 1)]
    assert [x["parent"] for x in steps_of(record, found[0])] == [None, 1, 2, 1]
    shown = in_process("show", record, found[0]["id"])[1]
    assert "Step 4, a branch after step 1" in shown and shown.count("| a\n") == 1


def test_equal_runs_are_separate_episodes(record, recording):
    assert tool_loop(recording, seed=1) == tool_loop(recording, seed=1)
    assert [(x["steps"], x["branches"]) for x in episodes(record)] == [(3, 1), (3, 1)]


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_prompt_that_extends_an_answer_joins_it(record, recording, as_ids):
    text, params = words(0, 700), greedy(allowed_token_ids=[70, 71])
    for addition in ("", " Then?", " And?"):
        text += addition
        prompt = ids(recording.get_tokenizer().encode(text)) if as_ids else text
        text += run(recording, prompt, params).outputs[0].text
    run(recording, words(0, 700) + " Another question.", params)
    assert [x["steps"] for x in episodes(record)] == [3, 1]


def test_space_grows_with_an_episodes_length(model, tmp_path):
    def size_after(turns):
        with LLM(model, record=(record := tmp_path / str(turns))) as llm:
            messages = []
            for turn in range(turns):
                messages = say(llm, messages + user(words(turn, 100)), 2)
        assert [x["steps"] for x in episodes(record)] == [turns]
        return len(stored_bytes(record))

    empty = size_after(1)
    # Linear growth gives 4 and quadratic growth 16. The file grows by whole pages.
    assert size_after(100) - empty < 7 * (size_after(25) - empty)


@pytest.mark.full
def test_the_oldest_episodes_go_at_the_size_limit(model, record, caplog):
    with LLM(model, record=record, record_bytes=2**20) as llm:
        prompts = [words(seed, 1500) for seed in range(160)]
        llm.generate(prompts, greedy(1), use_tqdm=False)
    kept = [x["title"][:20] for x in episodes(record)]
    assert 20 < len(kept) < 160 and "oldest episodes are deleted" in caplog.text
    assert kept == [" ".join(x.split())[:20] for x in prompts[-len(kept) :]]
    assert len(stored_bytes(record)) < 1.1 * 2**20
    assert in_process("replay", record, episodes(record)[0]["id"])[0] == 0


def test_a_forgotten_episode_leaves_no_text(record, recording):
    say(recording, say(recording, user("A private matter")) + user("More"))
    say(recording, user("Harmless"))
    [private] = episodes(record, "--grep", "private matter")
    assert b"private matter" in stored_bytes(record)
    assert as_json("forget", record, private["id"][:9]) == {"deleted": [private["id"]]}
    assert b"private matter" not in stored_bytes(record)
    assert in_process("replay", record)[1].startswith("1 step,")
    assert not as_json("forget", record, "--before", "1h")["deleted"]
    assert len(as_json("forget", record, "--before", "0s")["deleted"]) == 1
    assert not sqlite3.connect(record / FILE_NAME).execute("SELECT * FROM chunks").fetchall()


def test_a_full_disk_is_reported_and_stops_nothing(model, record, recording, caplog):
    connection = recording._recorder.database._connection
    connection.execute("PRAGMA max_page_count = 1")  # which SQLite raises to the present size
    output = run(recording, words(0, 9000), greedy())
    assert answer(output) == answer(run(LLM(model), words(0, 9000), greedy()))
    assert "disk is full" in caplog.text and not episodes(record)
    connection.execute("PRAGMA max_page_count = 100000")
    say(recording, user("a"))
    assert len(episodes(record)) == 1
    assert [(x["event"], x.get("writes")) for x in episodes(record, "--events")][1:] == [
        ("lost", 1)
    ]


def test_updates_and_adapters_are_events_and_replay(model, record, recording, tmp_path):
    lora = write_adapter(tmp_path / "adapter", model)
    messages = say(recording, user("a"))
    recording.update_weights(write_trained(tmp_path / "trained", model))
    recording.chat(messages + user("b"), greedy(), lora_request=lora, use_tqdm=False)
    events = [x["event"] for x in episodes(record, "--events")]
    assert events == ["start", "update_weights", "load_adapter"]
    [episode] = episodes(record)
    shown = in_process("show", record, episode["id"])[1]
    assert shown.index("Step 1") < shown.index("update_weights") < shown.index("Step 2")
    assert len({step["setup"]["fingerprint"] for step in steps_of(record, episode)}) == 2
    assert in_process("replay", record) == (0, "2 steps, 16 tokens: every bit is the same.\n")


def test_an_aborted_answer_replays_as_a_prefix(record, recording):
    recording.engine.add_request("a", "Hello", SamplingParams(max_tokens=None, ignore_eos=True))
    for _ in range(4):
        recording.engine.step()
    recording.engine.abort_request("a")
    [[aborted]] = (step["answers"] for step in steps_of(record, *episodes(record)))
    assert aborted["finish_reason"] == "abort" and len(aborted["token_ids"]) >= 4
    assert in_process("replay", record)[0] == 0


def test_other_files_and_later_formats_are_refused(model, record, tmp_path):
    with pytest.raises(OSError, match="holds no record"):
        episodes(record)
    assert not record.exists()
    LLM(model, record=record).close()
    sqlite3.connect(record / FILE_NAME).executescript("PRAGMA user_version = 2").connection.close()
    (tmp_path / FILE_NAME).write_text("Not a database, but long enough to be taken for one." * 9)
    for folder, cause in ((record, "format 2"), (tmp_path, "not a database")):
        before = (folder / FILE_NAME).read_bytes()
        for opening in (episodes, lambda x: LLM(model, record=x)):
            with pytest.raises(OSError, match=cause):
                opening(folder)
        assert (folder / FILE_NAME).read_bytes() == before
