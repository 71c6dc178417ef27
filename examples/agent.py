"""An agent's episode: a tool call, its result and an answer. It repeats, call id and all.

python examples/agent.py [MODEL]    # the default one is quick, and too small to answer well
"""

import json
import sys

from samebits import LLM, SamplingParams

FORECASTS = {"Oslo": "It is snowing.", "Rome": "It is sunny."}
CITY = {
    "properties": {"city": {"enum": list(FORECASTS)}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def episode(llm):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    params = SamplingParams(temperature=0.5, seed=1, max_tokens=60)
    # A model this small must be told when to call. A larger one can have "auto" in every turn.
    for choice in (TOOLS[0], "none"):
        [reply] = llm.chat(messages, params, tools=TOOLS, tool_choice=choice, use_tqdm=False)
        messages.append(reply.outputs[0].message)
        for call in messages[-1].get("tool_calls", []):
            forecast = FORECASTS[json.loads(call["function"]["arguments"])["city"]]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": forecast})
    return messages


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with LLM(model) as llm:
        messages = episode(llm)
        assert episode(llm) == messages  # this time from the cache
    print(*map(json.dumps, messages), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
