"""Chat, reasoning and tool calls, on a model that recites what each test needs."""

import json
import shutil

import jsonschema
import openai
import pytest
from support.checkpoints import edit_json, write_model, write_parrot
from support.serving import HI, Server
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from samebits import LLM, SamplingParams, StructuredOutputsParams

# The generation prompt ends in `cue`, and the cue picks the script.
TEMPLATE = """
{%- if tools %}<tool_call>{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}<|im_end|>
{%- endfor %}{{ cue | default("@plain") }}"""
THINK, THINK_END, ACCENT = 3, 4, [133, 242]
SCRIPTS = [
    ["@plain", "Hello", " there"],
    ["@accent", *ACCENT, "!!"],
    ["@abc", "ABC", "DE", "FGH", "IJK"],
    ["@think", THINK, "\nHmm", ", so\n", THINK_END, "\n\nYes", " indeed"],
    [
        "@hermes",
        "On it.\n<tool",
        '_call>\n{"name": "write", "argu',
        'ments": {"path": "a.txt", "id":',
        '42}}\n</tool_call>\n<tool_call>\n{"name": "stop"}\n</tool_call>',
    ],
    [
        "@xml",
        "<tool_call>\n<function=write>\n<parameter=path>\n1",
        "2\n</parameter>\n<parameter=id>\n3",
        "4\n</parameter>\n</function>\n</tool_call>",
    ],
]
WRITE = {
    "type": "object",
    "properties": {
        "path": {"enum": ["a.txt", "12"]},
        "id": {"type": "integer", "maximum": 99, "minimum": 0},
    },
    "required": ["path", "id"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "write", "parameters": WRITE}},
    {"type": "function", "function": {"name": "stop"}},
]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    folder = write_parrot(tmp_path_factory.mktemp("parrot"), SCRIPTS)
    edit_json(folder / "generation_config.json", max_new_tokens=400, do_sample=False)
    (folder / "ours.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(parrot):
    with Server(parrot, "--chat-template", parrot / "ours.jinja") as started:
        yield started


def both_ways(server, cue, **body):
    """The choice, after checking that the client's own accumulation of a stream equals it."""
    body = {"chat_template_kwargs": {"cue": cue}} | body
    whole = server.chat(**body).choices[0]
    with server.client.chat.completions.stream(model="m", messages=HI, extra_body=body) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot.choices[0]

    def essence(choice):
        x = choice.message
        calls = [(call.function.name, call.function.arguments) for call in x.tool_calls or ()]
        assert len({call.id for call in x.tool_calls or ()}) == len(calls)
        thoughts = [getattr(x, name, None) for name in ("reasoning", "reasoning_content")]
        return x.role, x.content or "", thoughts, calls, choice.finish_reason

    assert essence(streamed) == essence(whole)
    return whole


def calls_of(choice):
    return [(x.function.name, json.loads(x.function.arguments)) for x in choice.message.tool_calls]


def prompt_of(server, messages, **body):
    choice = server.chat(messages, max_tokens=1, return_token_ids=True, **body).choices[0]
    return server.json("/detokenize", {"tokens": choice.prompt_token_ids})["prompt"]


def test_unset_fields_follow_the_checkpoint(server):
    response = server.client.chat.completions.create(
        model="m", messages=HI, extra_body={"ignore_eos": True}
    )
    assert response.choices[0].message.content == "Hello there"
    assert response.usage.completion_tokens == 400


def test_the_role_comes_once_and_alone(server):
    first, second, *rest = (chunk.choices[0].delta for chunk in server.chat(stream=True))
    assert (first.role, first.content, second.content) == ("assistant", "", "Hello")
    assert not any(delta.role for delta in [second, *rest])


def test_the_clients_helper_counts_each_token_once(server):
    body = {"model": "m", "messages": HI, "n": 2, "logprobs": True}
    with server.client.chat.completions.stream(**body) as stream:
        choices = stream.get_final_completion().choices
    tokens = [[entry.token for entry in choice.logprobs.content] for choice in choices]
    assert tokens == [["Hello", " there", "<|im_end|>"]] * 2


def test_reasoning_can_be_left_out(server):
    assert both_ways(server, "@think").message.reasoning == "Hmm, so"
    message = both_ways(server, "@think", include_reasoning=False).message
    assert message.model_dump(exclude_none=True) == {"role": "assistant", "content": "Yes indeed"}


def test_a_grammar_covers_all_of_a_text_that_is_not_split(server, parrot):
    choice = {"choice": ["no", "No"]}
    assert server.complete("@think", structured_outputs=choice).choices[0].text in ("no", "No")
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(**choice))
    with LLM(parrot, chat_template=TEMPLATE) as llm:
        outputs = llm.generate(["@think", "<think>"], params)
        outputs += llm.chat(HI, params, chat_template_kwargs={"cue": "@think"})
    assert {output.outputs[0].text for output in outputs} <= {"no", "No"}


def test_a_continued_thought_is_still_reasoning(server):
    messages = [*HI, {"role": "assistant", "content": "<think>\nHmm"}]
    message = server.chat(messages, continue_final_message=True).choices[0].message
    assert (message.reasoning, message.content) == (", so", "Yes indeed")


def test_a_character_is_held_until_it_is_whole(server):
    assert [x.choices[0].text for x in server.complete("@accent", stream=True)] == ["ď", "!!", ""]
    chunks = server.complete([69, ACCENT[0]], stream=True)
    assert "".join(x.choices[0].text for x in chunks) == "ď!!"


def test_the_start_of_a_stop_string_is_held(server):
    def texts(stop):
        return [x.choices[0].text for x in server.complete("@abc", stream=True, stop=stop)]

    assert texts(["DEFGHIJ"]) == ["ABC", ""]
    assert texts(["DEFGHX"]) == ["ABC", "DEFGHIJK", ""]


def test_sentencepiece_keeps_its_leading_space(parrot, tmp_path):
    folder = shutil.copytree(parrot, tmp_path / "model")
    words = {f"▁w{i}": i for i in range(384)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="▁w0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    with Server(folder) as server:
        assert server.complete("w9 w133", max_tokens=1).choices[0].text == " w242"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.chat()


@pytest.mark.parametrize(
    "limits",
    [
        {"max_tokens": 1},
        {"max_completion_tokens": 1},
        {"max_completion_tokens": 1, "max_tokens": 9},
    ],
)
def test_a_cut_answer_says_length(server, limits):
    choice = both_ways(server, "@plain", **limits)
    assert (choice.message.content, choice.finish_reason) == ("Hello", "length")


def test_logprobs(server):
    cue = {"cue": "@accent"}
    choice = server.chat(logprobs=True, top_logprobs=2, chat_template_kwargs=cue).choices[0]
    entries = choice.logprobs.content
    assert bytes(entries[0].bytes + entries[1].bytes).decode() == "ď"
    assert all(len(x.top_logprobs) == 2 and x.top_logprobs[0].logprob == x.logprob for x in entries)


def test_message_shapes_that_clients_send(server):
    roles = ["system", "user", "assistant", "tool"]
    plain = prompt_of(server, [{"role": role, "content": "hi"} for role in roles])
    parts = [{"role": role, "content": [{"type": "text", "text": "hi"}]} for role in roles]
    assert prompt_of(server, parts) == plain
    parts[0] |= {"role": "developer", "type": "text", "id": "1", "refusal": None}
    for _ in range(2):
        assert prompt_of(server, parts, novelty=1, tools=[], tool_choice="none") == plain
    assert server.log.count("novelty") == 1


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_earlier_calls_are_replayed_once_encoded(server, content):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    turn = {"role": "assistant", "tool_calls": [call], "reasoning": "why"} | content
    prompt = prompt_of(server, [*HI, turn, {"role": "tool", "tool_call_id": "1", "content": "ok"}])
    assert 'assistant:{"a": "é"}<think>why</think><|im_end|>' in prompt


BAD_CHATS = [
    ({"messages": []}, "no messages"),
    ({"messages": [{"role": "user"}]}, "no content"),
    ({"messages": [{"role": "king", "content": "a"}]}, "role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ({"messages": [{"role": "assistant", "tool_calls": [3]}]}, "tool call"),
    ({"tools": [{"type": "function"}]}, "each tool"),
    ({"tool_choice": "required"}, "needs tools"),
    ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"response_format": {"type": "json_schema"}}, "needs json_schema"),
    ({"structured_outputs": {"json": {"type": "string", "pattern": "(?=a)"}}}, "look-around"),
]


@pytest.mark.parametrize(("body", "cause"), BAD_CHATS, ids=[x for _, x in BAD_CHATS])
def test_bad_chats(server, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.chat(stream=True, **body)


@pytest.mark.parametrize("cue", ["@think", "<think>"])
def test_reasoning_is_split_from_content(server, cue):
    message = both_ways(server, cue).message
    assert (message.reasoning, message.content) == ("Hmm, so", "Yes indeed")


@pytest.mark.parametrize("cue", ["@think", "<think>"])
def test_a_grammar_starts_after_the_reasoning(server, cue):
    message = both_ways(server, cue, structured_outputs={"choice": ["up", "down"]}).message
    assert message.reasoning == "Hmm, so" and message.content in ("up", "down")


def test_hermes_calls(server):
    choice = both_ways(server, "@hermes", tools=TOOLS)
    assert calls_of(choice) == [("write", {"path": "a.txt", "id": 42}), ("stop", {})]
    assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
    assert len(calls_of(both_ways(server, "@hermes", tools=TOOLS, parallel_tool_calls=False))) == 1
    assert not both_ways(server, "@hermes", tools=TOOLS, tool_choice="none").message.tool_calls


def test_xml_calls_take_their_types_from_the_schema(server):
    assert calls_of(both_ways(server, "@xml", tools=TOOLS)) == [("write", {"path": "12", "id": 34})]


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "write"}}]
)
def test_a_forced_call_is_enforced(server, choice):
    answer = both_ways(server, "@plain", tools=TOOLS[:1], tool_choice=choice)
    [(name, arguments)] = calls_of(answer)
    jsonschema.validate(arguments, WRITE)
    assert (name, answer.finish_reason) == ("write", "tool_calls")


def test_a_forced_call_needs_no_tools_in_the_template(tmp_path):
    with Server(write_model(tmp_path, max_position_embeddings=2048)) as server:
        choice = {"type": "function", "function": {"name": "write"}}
        [(name, arguments)] = calls_of(server.chat(tools=TOOLS, tool_choice=choice).choices[0])
        assert f'"name": "{name}"' in prompt_of(server, HI, tools=TOOLS)
    jsonschema.validate(arguments, WRITE)


def test_whitespace_cannot_run_away(server):
    [newline] = server.json("/tokenize", {"prompt": "\n"})["tokens"]
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": WRITE}}
    choice = both_ways(server, "</think>", response_format=form, logit_bias={newline: 100})
    assert choice.finish_reason == "stop" and "\n" * 24 in choice.message.content
    jsonschema.validate(json.loads(choice.message.content), WRITE)
