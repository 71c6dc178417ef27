"""Reads a record through its commands, and makes episodes for it."""

import json

from samebits import SamplingParams

from .commands import in_process

PLACE = {"properties": {"place": {"const": "home"}}, "required": ["place"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "parameters": PLACE | {"additionalProperties": False}},
    }
]
LETTERS = list(range(69, 95))  # of the tiny models' tokenizer


def as_json(command, *arguments):
    return json.loads(in_process(command, *arguments, "--json")[1])


def episodes(record, *flags):
    return list(map(json.loads, in_process("episodes", record, *flags, "--json")[1].splitlines()))


def steps_of(record, episode):
    return as_json("show", record, episode["id"])["steps"]


def stored_bytes(record):
    return b"".join(path.read_bytes() for path in record.iterdir())


def say(llm, messages, max_tokens=8, **options):
    """The conversation, with one more sampled answer."""
    params = SamplingParams(max_tokens=max_tokens, allowed_token_ids=LETTERS, **options)
    [output] = llm.chat(messages, params, use_tqdm=False)
    return [*messages, output.outputs[0].message]


def tool_loop(llm, results=("Snow", "Rain"), seed=None):
    """A forced call for each result, and then a sampled answer. Returns the conversation."""
    messages = [{"role": "user", "content": "Go."}]
    for result in results:
        params = SamplingParams(max_tokens=200, seed=seed)
        [output] = llm.chat(messages, params, tools=TOOLS, tool_choice=TOOLS[0], use_tqdm=False)
        [call] = (message := output.outputs[0].message)["tool_calls"]
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]
    return say(llm, messages, 24, seed=seed)
