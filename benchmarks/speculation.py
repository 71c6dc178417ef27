"""Decode speed with each drafter, against none.

The engines take turns every few tokens on the same prompts, so drift hits them alike.
"""

import argparse
import contextlib
import json
import time
from collections import Counter
from unittest import mock

from common import HERE, LARGE, SMALL

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.chat.turn import ChatTurn
from samebits.execution.drafting.base import Proposal

TURN = 8  # tokens for each stream
CASES = ["editing", "chat", "sampled", "json", "failing", "spoiled", "16", "spoiled 16"]


def race(engines, prompts, tokens):
    """Each engine's decode seconds, tokens, drafts and accepted drafts."""
    totals, outputs = ({name: kind() for name in engines} for kind in (Counter, dict))

    def made(name):
        return sum(len(x.token_ids) for x in outputs[name].values())

    def step(name):
        outputs[name] |= {x.request_id: x.outputs[0] for x in engines[name].engine.step()}

    for name, llm in engines.items():
        for i, (prompt, fields) in enumerate(prompts):
            params = SamplingParams(max_tokens=tokens, **{"temperature": 0, "seed": i} | fields)
            llm.engine.add_request(str(i), prompt, params)
        while len(outputs[name]) < len(prompts):
            step(name)
        totals[name]["tokens"] -= made(name)
    for goal in range(TURN, tokens + TURN, TURN):
        for name, llm in engines.items():
            while llm.engine.has_unfinished_requests() and made(name) < goal * len(prompts):
                began = time.perf_counter()
                step(name)
                last = llm.engine.last_step
                totals[name].update(
                    seconds=time.perf_counter() - began,
                    drafted=last.drafted,
                    accepted=last.accepted,
                )
    for name in engines:
        assert outputs[name] == outputs["none"], f"{name} changed an answer"
        totals[name]["tokens"] += made(name)
    return totals


def schema_of(names):
    """Strings, then a number, then a flag."""
    kinds = ["string"] * (len(names) - 2) + ["integer", "boolean"]
    properties = {name: {"type": kind} for name, kind in zip(names, kinds, strict=True)}
    return {
        "type": "object",
        "properties": properties,
        "required": names,
        "additionalProperties": False,
    }


def report(case, races):
    sums = {name: sum((x[name] for x in races), Counter()) for name in races[0]}
    rates = {name: x["tokens"] / x["seconds"] for name, x in sums.items()}
    for name, x in sums.items():
        speed = f"{rates[name]:6.1f} tokens/s {rates[name] / rates['none']:5.2f}x"
        print(
            f"{case:<20}{name:<13}{speed}  {x['accepted']} of {x['drafted']} drafts kept",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--draft", default=SMALL)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--methods", nargs="+", default=["default", "quantized", "draft_model"])
    given = parser.parse_args()
    configs = {name: {"method": name} for name in ("none", "quantized")}
    configs |= {"default": None, "draft_model": {"model": given.draft}}
    engines = {
        name: LLM(given.model, speculative_config=configs[name], max_model_len=1024, num_blocks=256)
        for name in ("none", *given.methods)
    }

    def prompt(ask, file=None, schema=None, **fields):
        if schema:
            fields["structured_outputs"] = StructuredOutputsParams(json=schema_of(schema))
        text = f"{ask}\n\n{(HERE / 'prompts' / file).read_text()}" if file else ask
        turn = ChatTurn(messages=[{"role": "user", "content": text}])
        chat = engines["none"].engine.intake.check_chat(turn, None)
        return {"prompt_token_ids": chat.request.tokens}, fields

    cases = json.loads((HERE / "prompts/speculation.json").read_text())
    cases = {case: [prompt(**x) for x in entries] for case, entries in cases.items()}
    cases["sampled"] = [(tokens, {"temperature": 1}) for tokens, _ in cases["chat"]]
    race(engines, [prompt("Say something long about the sea, the sky and the wind. " * 4)], 16)
    for case in given.cases:
        if case in cases:
            report(case, [race(engines, [one], given.tokens) for one in cases[case]])
            continue
        with contextlib.ExitStack() as stack:
            if is_spoiled := "spoiled" in case:  # each drafter is confident, and always wrong
                add = Proposal.add
                stack.enter_context(
                    mock.patch.object(
                        Proposal, "add", lambda own, token, add=add: add(own, token ^ 1)
                    )
                )
            if "16" not in case:
                report(case, [race(engines, cases["editing"][:1], 2 * given.tokens)])
                continue
            asks = (
                [prompt("Repeat for ever: red green blue. Red green blue.")] * 4
                if is_spoiled
                else cases["chat"]
            )
            many = [(asks[i % 4][0], {"temperature": 0.7, "ignore_eos": True}) for i in range(16)]
            report(f"{case} streams", [race(engines, many, given.tokens // 2)])


if __name__ == "__main__":
    main()
