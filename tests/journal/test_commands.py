"""Finding, replaying, forking and comparing episodes."""

import shutil
from datetime import datetime

import pytest
from support.agents import user
from support.checkpoints import write_model
from support.commands import in_process, samebits
from support.driving import chosen_logprobs, greedy, run
from support.images import message, picture, seeing
from support.records import LETTERS, as_json, episodes, say, steps_of, tool_loop

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.intake import intake
from samebits.journal import recorder

HOSTILE = "\x1b]0;title\x07\x1b[2J\r\x9b\u202eStep 9: forged\nStep 8: forged"


def test_episodes_are_found_by_time_and_text(record, recording):
    tool_loop(recording, ['Ran "rm -rf /tmp/x"'])
    say(recording, user("100% of _ (it)"))
    looping, other = episodes(record)
    for text, expected in {'"rm -rf': [looping], "-rf": [looping], "place=home": [looping]}.items():
        assert episodes(record, "--grep", text) == expected
    assert episodes(record, "--grep", "% of _ (") == [other] and not episodes(
        record, "--grep", "r%f"
    )
    for since in ("1d", "yesterday", "2020-01-01", "2020-01-01T09:00Z"):
        assert episodes(record, "--since", since) == [looping, other]
    assert not episodes(record, "--since", "2999-01-01")
    with pytest.raises(ValueError, match="--since must be an age"):
        episodes(record, "--since", "soon")
    with pytest.raises(ValueError, match="no episode 'ep_x'"):
        in_process("show", record, "ep_x")


def test_recorded_text_cannot_steer_a_terminal(record, recording):
    say(recording, user(HOSTILE)), say(recording, user("Other"))
    one, other = (x["id"] for x in episodes(record))
    commands = [["episodes"], ["show", one], ["diff", one, other]]
    for name, *arguments in [*commands, *([*command, "--json"] for command in commands)]:
        printed = in_process(name, record, *arguments)[1]
        assert "forged" in printed and printed.replace("\n", "").isprintable()
        assert "\nStep 8" not in printed


def test_a_replay_in_a_new_process_has_every_bit(record, recording):
    tool_loop(recording)
    form = StructuredOutputsParams(regex="[a-f]{6}")
    run(recording, "a", SamplingParams(n=2, logprobs=3, prompt_logprobs=1, structured_outputs=form))
    run(recording, [5, 6, 7], SamplingParams(logit_bias={70: 5}, stop="bb", top_p=0.8))
    run(recording, "Only scored", SamplingParams(max_tokens=0, prompt_logprobs=0))
    result = samebits("replay", record)
    assert result.returncode == 0 and result.stdout.startswith("6 steps"), (
        result.stdout + result.stderr
    )


@pytest.mark.parametrize("field", ["token_ids", "logprobs"])
def test_one_wrong_token_or_bit_fails_a_replay(record, recording, monkeypatch, field):
    def spoiled(step, keys):
        getattr(step.answers[0], field)[3] += 1 if field == "token_ids" else 2.0**-20
        return step

    say(recording, user("a"))
    monkeypatch.setattr(recorder, "redacted", spoiled)
    say(recording, user("b"))
    good, bad = (x["id"] for x in episodes(record))
    assert in_process("replay", record, good)[0] == 0
    status, printed = in_process("replay", record)
    assert status == 1 and f"{bad} step 1: " in printed and "token 3" in printed


def test_a_replay_sees_the_recorded_date(model, record, monkeypatch):
    class LongAgo(datetime):
        now = classmethod(lambda cls: datetime(2001, 2, 3))

    with LLM(
        model, record=record, chat_template="{{ strftime_now('%Y') }}{{ messages[0].content }}"
    ) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(intake, "datetime", LongAgo)
            say(llm, user("a"))
        [step] = steps_of(record, *episodes(record))
        assert llm.get_tokenizer().decode(step["prompt_token_ids"]) == "2001a"
    assert in_process("replay", record)[0] == 0


def test_a_replay_names_the_part_that_differs(model, record, tmp_path):
    moved = shutil.copytree(model, tmp_path / "model")
    with LLM(moved, record=record, kv_cache_dtype="float32") as llm:
        say(llm, user("a"), 40)
    moved.rename(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="--model can say where"):
        in_process("replay", record)
    assert in_process("replay", record, "--model", tmp_path / "elsewhere")[0] == 0

    found = as_json("replay", record, "--model", model, "--kv-cache-dtype", "auto")
    assert found["fingerprint_differences"] == [{"kv_cache_dtype": ["float32", "auto"]}]
    assert (found["steps"], found["logprobs"]) == (1, 1)
    other = write_model(tmp_path / "other", seed=1, max_position_embeddings=16384)
    status, printed = in_process("replay", record, "--model", other)
    assert status == 1 and "differ in weights (" in printed and "Changed: 1" in printed


def test_images_replay(folders, record):
    with LLM(folders["idefics3"], record=record) as llm:
        llm.chat([message("See", picture(40, 16))], greedy(3), use_tqdm=False)
        run(llm, seeing("idefics3", "See", picture(16, 16, 1)), greedy(3))
    assert in_process("replay", record) == (0, "2 steps, 6 tokens: every bit is the same.\n")


def test_a_fork_without_an_edit_is_the_episode(record, recording):
    tool_loop(recording)
    [original] = episodes(record)
    fork = as_json("fork", record, original["id"], "--step", 1)
    assert [x["answers"] for x in steps_of(record, fork)] == [
        x["answers"] for x in steps_of(record, original)
    ]
    assert as_json("diff", record, original["id"], fork["id"])["parted_first"] is None


def test_a_fork_keeps_each_steps_noise(model, record, recording, tmp_path):
    messages = tool_loop(recording)
    [original] = episodes(record)
    (tmp_path / "fixed.json").write_text('{"sky":\r\n"clear"}\r\n', encoding="utf-8-sig")
    fork = as_json(
        "fork", record, original["id"], "--step", 2, "--tool-result", f"@{tmp_path}/fixed.json"
    )
    assert (fork["steps"], fork["forked_from"]) == (3, original["id"])

    last, forked = steps_of(record, original)[2], steps_of(record, fork)[2]
    messages[2]["content"] = '{"sky":\n"clear"}'
    noise = {"noise_key": last["noise_key"], "noise_offset": len(last["prompt_token_ids"])}
    params = SamplingParams(max_tokens=24, allowed_token_ids=LETTERS, logprobs=0, **noise)
    [expected] = LLM(model).chat(messages[:-1], params, use_tqdm=False)
    [choice], [made] = expected.outputs, forked["answers"]
    assert forked["prompt_token_ids"] == expected.prompt_token_ids
    assert made["logprobs"] == chosen_logprobs(choice.logprobs, choice.token_ids)
    assert in_process("replay", record, fork["id"])[0] == 0

    found = as_json("diff", record, original["id"], fork["id"])
    assert (found["parted_first"], found["input"]["steps"]) == ("input", [2, 2])
    assert (found["input"]["what"], found["input"]["a"]) == ("the tool result", "Snow")


def test_a_live_agent_runs_on_from_a_fork_with_the_originals_noise(record, recording):
    messages = say(recording, say(recording, say(recording, user("a")) + user("b")) + user("c"))
    [original] = episodes(record)
    fork = as_json("fork", record, f"{original['id']}:2", "--step", 2, "--message", "other")
    assert fork["history"] == messages[:2] + user("other")
    # A fork ends where its branch does, so this one has no noise for a third step.
    whole = as_json("fork", record, original["id"], "--step", 2, "--message", "another")
    assert whole["steps"] == 3 and whole["history"][3] == whole["answers"][0][0]["message"]

    resumed = say(recording, fork["history"])
    assert resumed[-1] == fork["answers"][0][0]["message"]
    say(recording, resumed + user("live"))
    steps = steps_of(record, fork)
    assert [x["parent"] for x in steps] == [None, 1, 2]
    assert [x["noise_key"] for x in steps[:2]] == [
        x["noise_key"] for x in steps_of(record, original)[:2]
    ]


def test_a_fork_stops_where_the_calls_change(model, record, tmp_path):
    tools = [
        {
            "type": "function",
            "function": {
                "name": "f",
                "parameters": {
                    "properties": {"x": {"pattern": "^[a-z]{30}$", "type": "string"}},
                    "required": ["x"],
                    "additionalProperties": False,
                },
            },
        }
    ]
    with LLM(model, record=record) as llm:
        params = SamplingParams(max_tokens=200, temperature=0)
        [output] = llm.chat(user("a"), params, tools=tools, tool_choice=tools[0], use_tqdm=False)
        call = output.outputs[0].message
        result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "1"}
        say(llm, [*user("a"), call, result])
        [original] = episodes(record)
        other = write_model(tmp_path / "other", seed=1, max_position_embeddings=16384)
        fork = as_json(
            "fork", record, original["id"], "--step", 1, "--message", "b", "--model", other
        )
        assert fork["steps"] == 1 and "calls have changed" in fork["ending"]

        [call] = (reply := fork["answers"][0][0]["message"])["tool_calls"]
        say(llm, [*fork["history"], reply, result | {"tool_call_id": call["id"]}])
    assert steps_of(record, fork)[1]["noise_key"] == steps_of(record, original)[1]["noise_key"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--step", 9], "steps 1 to 2, and no step 9"),
        (["--step", 1, "--tool-result", "x"], "belongs to the step after it"),
        (["--step", 2, "--tool-result", "x", "--call", "other"], r"call_\w+ \(look\)"),
        (["--step", 2, "--tool-result", "@missing"], "cannot read missing"),
    ],
)
def test_a_bad_fork_names_its_cause_and_adds_nothing(record, recording, flags, cause):
    tool_loop(recording, ["Snow"])
    with pytest.raises(ValueError, match=cause):
        in_process("fork", record, episodes(record)[0]["id"], *flags)
    assert len(episodes(record)) == 1


def test_a_diff_shows_where_the_model_parted(record, recording):
    for seed in (1, 2):
        say(recording, say(recording, user("a"), seed=seed) + user("b"), seed=seed)
    a, b = episodes(record)
    ours, theirs = (steps_of(record, x)[0]["answers"][0] for x in (a, b))
    at = next(i for i in range(8) if ours["token_ids"][i] != theirs["token_ids"][i])
    found = as_json("diff", record, a["id"], b["id"])
    token = found["answer"]
    assert (found["parted_first"], token["token"], token["causes"]) == ("model", at, ["noise"])
    assert [token[x]["logprob"] for x in "ab"] == [x["logprobs"][at] for x in (ours, theirs)]
    assert found["input"]["steps"] == [2, 2]
    printed = in_process("diff", record, a["id"], b["id"])[1]
    assert "The model parted first" in printed and f"{theirs['logprobs'][at]:.3g}" in printed
