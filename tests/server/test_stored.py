"""Stored responses, conversations and threads, against the same history sent whole."""

import random

import anthropic
import openai
import pytest
from openai.types.conversations import ConversationItemList
from openai.types.responses import Response, ResponseItemList
from support.agents import FLAT_TOOLS, IDS, THEIR_TOOLS, user, write_agent
from support.serving import Server

from samebits.journal import stored

SCORED = {"model": "m", "tools": FLAT_TOOLS, "top_logprobs": 2, "extra_body": IDS}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(write_agent(tmp_path_factory.mktemp("parrot"))) as started:
        started.claude = anthropic.Anthropic(base_url=started.url, api_key="none", max_retries=0)
        yield started


def bits(response):
    return response.prompt_token_ids, response.token_ids, [x.model_dump() for x in response.output]


def result_for(response):
    return [
        {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "Snow"}
    ]


def streamed(create, **body):
    *_, last = create(stream=True, **body)
    return last.response


def test_each_way_to_continue_gives_the_bits_of_the_whole_history(server):
    create, conversation = server.client.responses.create, server.client.conversations.create().id
    first = streamed(
        create, input="@call", instructions="Once.", conversation=conversation, **SCORED
    )
    assert first.store and [x.type for x in first.output] == [
        "reasoning",
        "message",
        "function_call",
    ]
    result, references = (
        result_for(first),
        [{"type": "item_reference", "id": x.id} for x in first.output],
    )
    whole = create(input=[*user("@call"), *first.output, *result], store=False, **SCORED)
    continued = [
        create(input=result, previous_response_id=first.id, **SCORED),
        create(input=user("@call") + references + result, **SCORED),
        streamed(create, input=result, conversation={"id": conversation}, **SCORED),
    ]
    assert all(bits(x) == bits(whole) for x in continued) and whole.output_text == "It is cold."
    assert (continued[0].previous_response_id, continued[2].conversation.id) == (
        first.id,
        conversation,
    )

    third = create(
        input=[*user("@call"), *first.output, *result, *whole.output, *user("@done")], **SCORED
    )
    server.client.responses.delete(first.id)
    for history in ({"previous_response_id": continued[0].id}, {"conversation": conversation}):
        assert bits(create(input="@done", **history, **SCORED)) == bits(third)


def test_items_that_differ_never_share_an_id(server):
    cut, whole = (
        server.client.responses.create(model="m", input="@done", max_output_tokens=n)
        for n in (1, 9)
    )
    assert cut.output_text != whole.output_text
    for response in (cut, whole):
        given = [{"type": "item_reference", "id": response.output[0].id}, *user("a")]
        counts = [
            server.client.responses.input_tokens.count(input=x)
            for x in (given, [*response.output, *user("a")])
        ]
        assert counts[0] == counts[1]


def test_a_response_is_read_listed_and_deleted(server):
    responses = server.client.responses
    made = responses.create(model="m", input=[x for i in range(25) for x in user(f"{i} @done")])
    assert responses.retrieve(made.id) == made
    Response.model_validate(server.json(f"/v1/responses/{made.id}"))
    ResponseItemList.model_validate(server.json(f"/v1/responses/{made.id}/input_items"))
    texts = [x.content[0].text for x in responses.input_items.list(made.id)]  # in two pages
    assert texts == [f"{i} @done" for i in reversed(range(25))]
    responses.delete(made.id)
    unstored = responses.create(model="m", input="Unstored @done", store=False)
    for gone in (made, unstored):
        for read in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                read(gone.id)
        with pytest.raises(openai.BadRequestError, match=gone.id) as refusal:
            responses.create(model="m", input="a", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError, match=gone.output[0].id):
            responses.create(model="m", input=[{"id": gone.output[0].id}])


def test_a_conversation_is_edited_and_deleted(server):
    conversations = server.client.conversations
    name = conversations.create(items=user("a"), metadata={"k": "1"}).id
    assert conversations.update(name, metadata={"k": "2"}) == conversations.retrieve(name)
    [added, _] = conversations.items.create(name, items=user("b") + user("@done")).data
    assert conversations.items.retrieve(added.id, conversation_id=name) == added
    assert conversations.items.delete(added.id, conversation_id=name).metadata == {"k": "2"}
    with pytest.raises(openai.BadRequestError, match="role"):
        conversations.items.create(name, items=[{"content": "No role"}])
    server.client.responses.create(model="m", conversation=name)
    ConversationItemList.model_validate(server.json(f"/v1/conversations/{name}/items"))
    items = conversations.items.list(name, order="asc", limit=2)
    assert [x.content[0].text for x in items] == ["a", "@done", "It is cold."]
    assert conversations.delete(name).deleted
    with pytest.raises(openai.NotFoundError):
        server.client.responses.create(model="m", input="a", conversation=name)


def test_references_cannot_make_a_history_of_any_size(server):
    name = server.client.conversations.create(items=user("a" * 9_000_000)).id
    with pytest.raises(openai.BadRequestError, match="past the limit"):
        server.client.conversations.items.create(name, items=user("b" * 9_000_000))
    assert len(server.json(f"/v1/conversations/{name}/items")["data"]) == 1


def test_a_thread_gives_the_bits_of_the_whole_history(server):
    def create(messages, **body):
        return server.claude.beta.messages.create(
            model="m", max_tokens=40, messages=messages, extra_body=IDS, **body
        )

    setting = {"system": "Be brief.", "tools": THEIR_TOOLS}
    first = create(user("@call"), thread={"type": "create"}, **setting)
    result = user([{"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Snow"}])
    whole = create(
        [*user("@call"), {"role": "assistant", "content": first.content}, *result], **setting
    )
    thread = {"type": "continue", "previous_message_id": first.id}
    second = create(result, thread=thread)
    assert (second.prompt_token_ids, second.token_ids) == (whole.prompt_token_ids, whole.token_ids)
    with pytest.raises(anthropic.BadRequestError, match="thread_fingerprint_mismatch"):
        create(result, thread=thread, system="Other.")
    with pytest.raises(anthropic.types.ThreadNotFoundError):
        create(result, thread=thread | {"previous_message_id": whole.id})


def test_memory_is_bounded_and_what_was_read_lately_stays(monkeypatch):
    monkeypatch.setattr(stored, "MEMORY_BYTES", 400_000)
    store, chance = stored.Store(None), random.Random(0)
    for name in map(str, range(40)):
        store.put(name, {(name, "item"): chance.randbytes(20_000).hex()})
        assert store.get("item", "0")
    kept = [name for name in range(40) if store.get("item", str(name))]
    assert 3 < len(kept) < 20 and kept == [0, *range(41 - len(kept), 40)]
