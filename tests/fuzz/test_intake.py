"""Any request is answered or refused as the client's fault, and leaves nothing behind."""

import json

import pytest
from support.checkpoints import write_model
from support.driving import assert_nothing_leaked
from support.fuzzing import chances, damage_bytes, damage_value
from support.serving import Server

from samebits import SamplingParams, StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/a"},
        "b": {"type": "array", "items": {"enum": [1, "x"]}, "maxItems": 2},
        "c": {"oneOf": [{"type": "number", "minimum": 0, "multipleOf": 2}, {"const": None}]},
    },
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"a": {"type": "string", "pattern": "^a+$", "format": "date", "maxLength": 3}},
}
FORMS = [{"json": SCHEMA}, {"regex": "[ab]+"}, {"choice": ["a"]}, {"grammar": 'root ::= "a"+'}]
SAMPLINGS = [
    {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": 1, "n": 2},
    {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1, "min_tokens": 1},
    {"stop": ["b"], "stop_token_ids": [9], "bad_words": ["a b"], "truncate_prompt_tokens": 9},
    {"allowed_token_ids": [5, 6], "prompt_logprobs": 1, "ignore_eos": True, "max_loops": 1},
    *({"structured_outputs": form} for form in FORMS),
]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}], "name": "a"},
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "1"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
STREAM = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
CHAT = {"messages": MESSAGES, "max_completion_tokens": 3}
BODIES = {
    "/v1/completions": [
        *({"prompt": "a b", "max_tokens": 3} | sampling for sampling in SAMPLINGS),
        {"prompt": [[5], "é"], "echo": True, "logprobs": 1, "max_tokens": 0} | STREAM,
        {"prompt": [5, 6], "logit_bias": {"5": 1}, "priority": 1, "cache_salt": "a", "model": "m"},
    ],
    "/v1/chat/completions": [
        CHAT | STREAM | {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": 1}},
        CHAT | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        CHAT | {"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}},
        CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        CHAT | {"continue_final_message": True, "add_generation_prompt": False},
    ],
    "/tokenize": [{"prompt": "a", "return_token_strs": True}, CHAT | {"tools": TOOLS}],
    "/detokenize": [{"tokens": [5, 300]}],
}
PATHS = [path for path, bodies in BODIES.items() for _ in bodies]


@pytest.mark.full
def test_damaged_bodies(tmp_path):
    model, statuses = write_model(tmp_path / "model", max_position_embeddings=1536), set()
    (model / "generation_config.json").write_text('{"max_new_tokens": 3}')
    with Server(model) as server:
        for chance in chances(600):
            path = chance.choice(PATHS)
            data = json.dumps(damage_value(chance, BODIES[path])).encode()
            if chance.random() < 0.1:
                data = damage_bytes(chance, data)
            status, _, text = server.fetch(path, data)
            assert status in (200, 400, 404) and "server_error" not in text, (data, text)
            statuses.add(status)
        server.wait_until_idle()
        assert statuses >= {200, 400} and "Traceback" not in server.log


def test_damaged_arguments(llm):
    calls = [
        {"prompts": ["a", {"prompt_token_ids": [5], "cache_salt": "a"}], "priority": [0, 1]},
        {"messages": MESSAGES, "tools": TOOLS, "chat_template_kwargs": {"a": 1}},
    ]
    answered = refused = 0
    for chance in chances(400):
        sampling, call = dict(chance.choice(SAMPLINGS)), chance.choice(calls)
        method = llm.chat if "messages" in call else llm.generate
        if chance.random() < 0.5:
            sampling = damage_value(chance, SAMPLINGS)
        else:
            call = {name: x for name, x in damage_value(chance, [call]).items() if name in call}
        try:
            if isinstance(form := sampling.get("structured_outputs"), dict):
                sampling["structured_outputs"] = StructuredOutputsParams(**form)
            if sampling.get("n") not in (2**31, 2**63, 2**64, 10**400):  # memory is the caller's
                params = SamplingParams(**sampling | {"max_tokens": 2})
                answered += len(method(**call, sampling_params=params, use_tqdm=False))
        except ValueError:
            refused += 1
        except TypeError as error:
            assert "argument" in str(error), (call, sampling)
    assert answered and refused
    assert_nothing_leaked(llm)
