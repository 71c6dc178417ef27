"""Runs a streamed two-turn tool loop through each agent library, against a server of your own.

It needs openai-agents and pydantic-ai-slim[openai,anthropic], and not samebits. pydantic-ai sends
no temperature to Messages, so give the server a --generation-config with do_sample false.
"""

import argparse
import asyncio
import json
import os

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import agents
import anthropic
import openai
import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

KEY, QUESTION = (
    "made-up",
    "What is the temperature in Oslo? Call get_temperature.",
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_temperature", "description": "Get the temperature in a city."}
called = []


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    called.append(city)
    return f"It is 17 degrees in {city}. Now tell the user so, in plain words."


async def with_openai(url, model):
    client, items = (
        openai.OpenAI(base_url=f"{url}/v1", api_key=KEY),
        [{"role": "user", "content": QUESTION}],
    )
    options = {
        "model": model,
        "tools": [{"type": "function", "parameters": CITY} | ABOUT],
        "temperature": 0,
    }
    for _ in range(2):
        with client.responses.stream(input=items, **options) as stream:
            response = stream.get_final_response()
        items += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            result = get_temperature(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    return response.output_text


async def with_anthropic(url, model):
    client, messages = (
        anthropic.Anthropic(base_url=url, api_key=KEY),
        [{"role": "user", "content": QUESTION}],
    )
    options = {
        "model": model,
        "tools": [ABOUT | {"input_schema": CITY}],
        "extra_body": {"temperature": 0},
    }
    for _ in range(2):
        with client.messages.stream(messages=messages, max_tokens=100, **options) as stream:
            reply = stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": x.id, "content": get_temperature(**x.input)}
            for x in calls
        ]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
    return "".join(block.text for block in reply.content if block.type == "text")


async def with_tool_runner(url, model):
    """Anthropic's own loop, which keeps its conversation in a thread on the server."""
    client, tool = anthropic.Anthropic(base_url=url, api_key=KEY), anthropic.beta_tool(strict=True)
    runner = client.beta.messages.tool_runner(
        model=model,
        max_tokens=100,
        tools=[tool(get_temperature)],
        messages=[{"role": "user", "content": QUESTION}],
        max_iterations=2,
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


async def with_openai_agents(url, model, **options):
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY), False)
    tools, settings = (
        [agents.function_tool(get_temperature)],
        agents.ModelSettings(temperature=0, max_tokens=100),
    )
    result = agents.Runner.run_streamed(
        agents.Agent("a", model=f"openai/{model}", tools=tools, model_settings=settings),
        QUESTION,
        max_turns=2,
        **options,
    )
    async for _ in result.stream_events():
        pass
    return result.final_output


async def with_pydantic_ai(model):
    async def consume(_, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(
        model,
        tools=[pydantic_ai.Tool(get_temperature, strict=True)],
        model_settings={"max_tokens": 100, "extra_body": {"temperature": 0}},
    )
    return (
        await agent.run(
            QUESTION,
            event_stream_handler=consume,
            usage_limits=pydantic_ai.UsageLimits(request_limit=2),
        )
    ).output


async def main(url):
    name = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).models.list().data[0].id
    responses = OpenAIResponsesModel(
        name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY)
    )
    messages = AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key=KEY))
    loops = {
        "openai": with_openai(url, name),
        "anthropic": with_anthropic(url, name),
        "anthropic's tool_runner": with_tool_runner(url, name),
        "openai-agents": with_openai_agents(url, name),
        "openai-agents, previous_response_id": with_openai_agents(
            url, name, auto_previous_response_id=True
        ),
        "pydantic-ai, Responses": with_pydantic_ai(responses),
        "pydantic-ai, Messages": with_pydantic_ai(messages),
    }
    for client, loop in loops.items():
        called.clear()
        [answer] = await asyncio.gather(loop, return_exceptions=True)
        print(f"{client}: called for {called}, and answered {answer!r}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    asyncio.run(main(parser.parse_args().url))
