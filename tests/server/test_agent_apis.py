"""Responses and Messages through their own packages, on a model that recites."""

import json
import os
import signal

import anthropic
import openai
import pytest
from support.agents import (
    CHAT_TOOLS,
    FLAT_TOOLS,
    IDS,
    KEY,
    THEIR_TOOLS,
    user,
    write_agent,
)
from support.commands import samebits
from support.images import message, picture
from support.serving import Server

from samebits import LLM, SamplingParams


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="module")
def server(parrot):
    with Server(parrot, "--api-key", KEY, "none") as started:
        started.claude = anthropic.Anthropic(base_url=started.url, api_key=KEY, max_retries=0)
        yield started


def respond(server, **body):
    """The response, after checking that the client's own accumulation of a stream equals it."""
    body = {"model": "m", "extra_body": IDS} | body
    whole, texts = server.client.responses.create(**body), {}
    with server.client.responses.stream(**body) as stream:
        seen = list(stream)
    for event in seen:
        if event.type.endswith(".delta"):
            texts[event.item_id] = texts.get(event.item_id, "") + event.delta
    done = [event.item for event in seen if event.type == "response.output_item.done"]
    assert done == whole.output and seen[-1].response.token_ids == whole.token_ids
    for item in done:
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "input", None)
        assert texts.get(item.id, "") == (item.arguments if text is None else text)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    openai.types.responses.Response.model_validate(whole.to_dict())
    return whole, [event.type.removeprefix("response.") for event in seen]


def converse(server, **body):
    body = {"model": "m", "max_tokens": 50, "extra_body": IDS} | body
    whole = server.claude.messages.create(**body)
    with server.claude.beta.messages.stream(**body) as stream:
        seen, streamed = [event.type for event in stream], stream.get_final_message()
    for name in ("content", "stop_reason", "stop_sequence"):
        ours, theirs = (x.model_dump(exclude_none=True).get(name) for x in (whole, streamed))
        assert ours == theirs
    anthropic.types.Message.model_validate(whole.to_dict())
    return whole, seen


def test_one_tool_loop_has_the_same_ids_in_every_api(server, parrot):
    chat, items, blocks = (
        [{"role": "system", "content": "Hi."}, *user("@call")],
        user("@call"),
        user("@call"),
    )
    with LLM(parrot) as llm:
        for expected in ("On it.", "It is cold."):
            [output] = llm.chat(
                chat, SamplingParams(temperature=0), tools=CHAT_TOOLS, use_tqdm=False
            )
            [choice], chatted = (
                output.outputs,
                server.chat(chat, tools=CHAT_TOOLS, **IDS).choices[0],
            )
            response, _ = respond(server, instructions="Hi.", input=items, tools=FLAT_TOOLS)
            theirs = {"system": "Hi.", "messages": blocks, "tools": THEIR_TOOLS}
            reply, _ = converse(server, **theirs)
            for own in (chatted, response, reply):
                assert own.prompt_token_ids == output.prompt_token_ids
                assert (own.token_ids, own.seed) == (choice.token_ids, 5)
            assert response.system_fingerprint == reply.system_fingerprint == llm.fingerprint
            assert choice.message["content"] == response.output_text == expected
            counted = server.client.responses.input_tokens.count(
                model="m", instructions="Hi.", input=items, tools=FLAT_TOOLS
            )
            usage = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
            assert server.claude.messages.count_tokens(model="m", **theirs).input_tokens == usage
            assert (
                counted.input_tokens
                == response.usage.input_tokens
                == usage
                == len(own.prompt_token_ids)
            )
            assert (
                reply.usage.cache_read_input_tokens
                == response.usage.input_tokens_details.cached_tokens
                > 0
            )
            for call in choice.message.get("tool_calls", ()):
                assert call == chatted.message.tool_calls[0].model_dump()
                assert call["id"] == response.output[-1].call_id == reply.content[-1].id
                assert (reply.stop_reason, reply.content[-1].input) == (
                    "tool_use",
                    {"city": "Oslo"},
                )
                chat += [
                    choice.message,
                    {"role": "tool", "tool_call_id": call["id"], "content": "3"},
                ]
                items += [
                    *response.output,
                    {"type": "function_call_output", "call_id": call["id"], "output": "3"},
                ]
                result = {"type": "tool_result", "tool_use_id": call["id"], "content": "3"}
                blocks += [{"role": "assistant", "content": reply.content}, *user([result])]
    assert reply.stop_reason == "end_turn" and "Hmm" in output.prompt


def test_the_order_of_events(server):
    response, seen = respond(server, input="@call", tools=FLAT_TOOLS)
    order = """created in_progress
        output_item.added reasoning_text.delta reasoning_text.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done
        output_item.done output_item.added function_call_arguments.delta
        function_call_arguments.done output_item.done completed"""
    assert [x for x, before in zip(seen, ["", *seen], strict=False) if x != before] == order.split()
    assert response.usage.output_tokens_details.reasoning_tokens == 1
    reply, seen = converse(server, messages=user("@call"), tools=THEIR_TOOLS)
    outline = [x for x in seen if x.startswith("message") or x.endswith(("start", "stop"))]
    block = ["content_block_start", "content_block_stop"]
    assert outline == ["message_start", *block * 3, "message_delta", "message_stop"]
    assert reply.content[0].thinking == "Hmm" and reply.content[0].signature


def test_custom_namespaced_and_hosted_tools(server):
    tools = [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
    tools += [{"type": "namespace", "name": "maps", "description": "Maps", "tools": FLAT_TOOLS}]
    [patch], [look] = (
        respond(server, input=x, tools=tools)[0].output for x in ("@patch", "@nested")
    )
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "a\nb")
    assert (look.type, look.namespace, look.name) == ("function_call", "maps", "look")
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id}
    result["output"] = [{"type": "input_text", "text": "Patched"}]
    history = [*user("a"), {"type": "web_search_call"}, {"type": "reasoning"}, patch, look, result]
    tokens = respond(server, input=history, tools=tools)[0].prompt_token_ids
    prompt = server.client.post("../detokenize", body={"tokens": tokens}, cast_to=object)["prompt"]
    assert all(x in prompt for x in ('{"input": "a\\nb"}', '"maps__look", "arg', "Patched"))
    assert "web_search" not in prompt


def test_limits_stops_and_prefills(server):
    response, seen = respond(server, input="@call", tools=FLAT_TOOLS, max_output_tokens=5)
    assert (seen[-1], response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]
    reply, _ = converse(server, messages=user("@done"), max_tokens=1)
    assert (reply.stop_reason, reply.content[0].text) == ("max_tokens", "It is")
    reply, _ = converse(server, messages=user("@done"), stop_sequences=["old"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "old")
    reply, _ = converse(server, messages=[*user("a"), {"role": "assistant", "content": "It is"}])
    assert reply.content[0].text == " cold."


def test_structured_output_forced_calls_and_logprobs(server):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    form = {"type": "json_schema", "schema": schema | {"additionalProperties": False}}
    text = {"format": form | {"name": "x", "strict": True}}
    assert json.loads(respond(server, input="@done", text=text)[0].output_text) == {"a": 1}
    reply, _ = converse(
        server, messages=user("@done"), output_config={"format": form}, max_tokens=200
    )
    assert json.loads(reply.content[0].text) == {"a": 1}
    tools, choice = [{"name": "f", "input_schema": form["schema"]}], {"type": "tool", "name": "f"}
    reply, _ = converse(
        server, messages=user("@done"), tools=tools, tool_choice=choice, max_tokens=300
    )
    assert reply.content[0].input == {"a": 1}
    [item] = respond(server, input="@done", top_logprobs=2)[0].output
    expected = server.chat(user("@done"), logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [x.to_dict() for x in item.content[0].logprobs] == [x.to_dict() for x in expected]


def test_what_claude_code_adds_changes_nothing(server):
    plain, _ = converse(server, system="Hi.", messages=user("@done"))
    system = [{"type": "text", "text": "x-anthropic-billing-header: 123"}]
    system += [{"type": "text", "text": "Hi.", "cache_control": {"type": "ephemeral"}}]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    extras = {"thinking": {"type": "adaptive"}, "metadata": {"user_id": "a"}, "tools": tools}
    reply, _ = converse(server, system=system, messages=user("@done"), **extras)
    assert reply.prompt_token_ids == plain.prompt_token_ids


def test_each_api_has_its_own_errors(server):
    def refusal(path, body, key=KEY):
        status, _, text = server.fetch(path, body, **{"x-api-key": key})
        return status, json.loads(text)

    good = {"messages": user("a"), "max_tokens": 1}
    cases = [
        (401, "authentication_error", "key", good, "wrong"),
        (404, "not_found_error", "does not exist", good | {"model": "x"}, KEY),
        (400, "invalid_request_error", "max_tokens", {"messages": user("a")}, KEY),
        (400, "invalid_request_error", "prompt is too long", good | {"system": "a" * 5000}, KEY),
        (400, "invalid_request_error", "document", good | {"system": [{"type": "document"}]}, KEY),
    ]
    for status, kind, cause, body, key in cases:
        found, shown = refusal("/v1/messages?beta=true", body, key)
        assert (found, shown["type"], shown["error"]["type"]) == (status, "error", kind)
        assert cause in shown["error"]["message"]
    assert (
        refusal("/v1/responses", {"input": "a" * 5000})[1]["error"]["code"]
        == "context_length_exceeded"
    )
    causes = {
        "no response 'resp_1'": {"input": "a", "previous_response_id": "resp_1"},
        "input_file": {"input": user([{"type": "input_file", "file_id": "a"}])},
        "role": {"input": [{"content": "a"}]},
        "tool_choice": {"input": "a", "tool_choice": "often"},
        "n: Input should": {"input": "a", "n": 2},
    }
    for cause, body in causes.items():
        status, shown = refusal("/v1/responses", body)
        assert status == 400 and cause in shown["error"]["message"]


def test_an_error_within_a_stream(server):
    hopeless = {"allowed_token_ids": [69], "bad_words": ["a"]}
    with pytest.raises(anthropic.APIStatusError, match="forbidden"):
        list(
            server.claude.messages.create(
                model="m", messages=user("a"), max_tokens=5, stream=True, extra_body=hopeless
            )
        )
    *_, last = server.client.responses.create(
        model="m", input="a", stream=True, extra_body=hopeless
    )
    assert (last.type, last.response.error.code) == ("response.failed", "invalid_prompt")


@pytest.mark.full
def test_a_silent_engine_gets_keep_alives(server):
    own = {"model": "m", "extra_body": {"ignore_eos": True}, "stream": True}
    with (
        server.client.responses.create(input="a", **own) as responses,
        server.claude.messages.with_streaming_response.create(
            messages=user("a"), max_tokens=4000, **own
        ) as messages,
    ):
        os.kill(server.engine_pid, signal.SIGSTOP)
        try:
            assert "event: ping" in messages.iter_lines()
            kinds = (event.type for event in responses)
            assert all("response.in_progress" in kinds for _ in range(2))
        finally:
            os.kill(server.engine_pid, signal.SIGCONT)


@pytest.mark.full
def test_batch_files(parrot, server, tmp_path):
    bodies = {"responses": {"input": "@call", "tools": FLAT_TOOLS}}
    bodies["messages"] = {"messages": user("@call"), "tools": THEIR_TOOLS, "max_tokens": 50}
    lines = [{"custom_id": x, "url": f"/v1/{x}", "body": body} for x, body in bodies.items()]
    for given in (lines, [*lines, lines[1] | {"body": {}}]):  # the second run resumes
        (tmp_path / "in").write_text("\n".join(map(json.dumps, given)))
        assert (
            samebits("run-batch", parrot, "-i", tmp_path / "in", "-o", tmp_path / "out").returncode
            == 0
        )
    results = [
        json.loads(x)["response"]["body"] for x in (tmp_path / "out").read_text().splitlines()
    ]
    assert results[0]["output"] == respond(server, **bodies["responses"])[0].to_dict()["output"]
    assert results[1]["content"] == converse(server, **bodies["messages"])[0].to_dict()["content"]
    assert results[2]["type"] == "error"


def test_images(folders):
    [_, part] = message("See", picture(40, 16))["content"]
    url = part["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    bodies = {
        "responses": {"input": user([{"type": "input_image", "image_url": url}])},
        "messages": {"messages": user([{"type": "image", "source": source}])},
    }
    with Server(folders["idefics3"]) as server:
        own = IDS | {"max_tokens": 8, "temperature": 1}
        expected = server.chat(user([part]), **own).choices[0]
        for path, body in bodies.items():
            found = server.json(f"/v1/{path}", body | own)
            assert (found["prompt_token_ids"], found["token_ids"]) == (
                expected.prompt_token_ids,
                expected.token_ids,
            )


def test_anthropics_tool_runner_keeps_its_conversation(server):
    @anthropic.beta_tool
    def look(city: str) -> str:
        """Looks."""
        return "Snow"

    def prompt_sizes(**options):
        body = {"model": "m", "max_tokens": 40, "system": "Be brief.", "messages": user("@call")}
        runner = server.claude.beta.messages.tool_runner(tools=[look], **body, **options)
        return [x.usage.input_tokens + x.usage.cache_read_input_tokens for x in runner]

    first, second = prompt_sizes()
    assert [first, second] == prompt_sizes(thread=False) and first < second


def prompt_of(server, path, **body):
    body = {"return_token_ids": True, "max_tokens": 1} | body
    status, _, text = server.fetch(path, body, Authorization=f"Bearer {KEY}")
    if status != 200:
        return status, json.loads(text)["error"]["message"]
    tokens = {"tokens": json.loads(text)["prompt_token_ids"]}
    return json.loads(server.fetch("/detokenize", tokens, Authorization=f"Bearer {KEY}")[2])[
        "prompt"
    ]


def test_tools_in_input_items_are_offered(server):
    listed = prompt_of(server, "/v1/responses", input="@call", tools=FLAT_TOOLS)
    for item in ({"type": "additional_tools", "role": "developer"}, {"type": "tool_search_output"}):
        items = [item | {"tools": FLAT_TOOLS}, *user("@call")]
        assert prompt_of(server, "/v1/responses", input=items) == listed
        named = {"type": "function", "name": "look"}
        reply = server.client.responses.create(model="m", input=items, tool_choice=named)
        assert reply.output[-1].name == "look"


def test_what_a_client_made_or_ran_is_translated_or_refused(server):
    outcome = {"stdout": "@listed", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    items = [
        {
            "type": "agent_message",
            "author": "a",
            "recipient": "b",
            "content": [{"type": "input_text", "text": "@told"}],
        },
        {"type": "web_search_call", "id": "ws", "action": {"query": "@hosted"}},
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["@ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [outcome]},
        {
            "type": "apply_patch_call",
            "call_id": "2",
            "operation": {"type": "delete_file", "path": "@file"},
        },
        {"type": "apply_patch_call_output", "call_id": "2", "status": "failed"},
        {
            "type": "function_call_output",
            "call_id": "3",
            "output": [{"type": "input_image", "image_url": "data:,"}],
        },
    ]
    prompt = prompt_of(server, "/v1/responses", input=items)
    assert all(x in prompt for x in ("@told", "@ls", "@listed", "@file", "failed", "cannot see"))
    assert "@hosted" not in prompt
    for path, body, cause in [
        (
            "responses",
            {"input": "a", "tools": [{"type": "local_shell"}]},
            "'local_shell' is not supported",
        ),
        (
            "responses",
            {"input": [{"type": "configuration_update"}]},
            "'configuration_update' is not",
        ),
        ("responses", {"input": user("a") * 16385}, "at most 16384 items"),
        (
            "messages",
            {"messages": user("a"), "tools": [{"type": "bash_20250124", "name": "bash"}]},
            "'bash_20250124' is not",
        ),
    ]:
        status, message = prompt_of(server, f"/v1/{path}", **body)
        assert status == 400 and cause in message
    reference = {"type": "item_reference", "id": "a"}
    status, message = prompt_of(server, "/v1/responses", input=[reference])
    assert status == 404 and "'a'" in message


def test_every_block_that_can_be_text_reaches_the_prompt(server):
    def text(words):
        return [{"type": "text", "text": words}]

    document = {"type": "document", "title": "@title", "context": "@context"}
    blocks = [
        {"type": "tool_reference", "tool_name": "@zap_rows"},
        {"type": "search_result", "source": "@source", "title": "@found", "content": text("@hit")},
        document | {"source": {"type": "content", "content": text("@inner")}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
        },
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}},
    ]
    content = [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]
    prompt = prompt_of(server, "/v1/messages", messages=user(content))
    wanted = ["@zap_rows", "@source", "@found", "@hit", "@title", "@context", "@inner"]
    assert all(x in prompt for x in (*wanted, "cannot read", "cannot see"))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_the_billing_line_is_dropped(server, ending):
    line, kept = "x-anthropic-billing-header: cc_version=1;", "Answer only in French."
    expected = prompt_of(server, "/v1/messages", system=kept, messages=user("a"))
    blocks = [{"type": "text", "text": x} for x in (line, kept, line + ending + kept)]
    for system in (line + ending + kept, blocks[:2], blocks[2:]):
        assert prompt_of(server, "/v1/messages", system=system, messages=user("a")) == expected
    assert kept in expected
