"""/v1/chat/completions."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

from ...chat.formats import CALL, CALL_END, THINK, THINK_END, opening_phase
from ...chat.reply import ReplyParser
from ...chat.tools import call_rules, schemas_of
from ...engine.intake import encode_prompt
from ...execution.sampling.grammar import rule_for
from ...outputs import Logprob, Logprobs
from ...util import checks
from ...worker.messages import Delta
from .bodies import ChatRequest, NamedTool, check_schema_size
from .common import Exchange, Json, Served, finite


@dataclass
class _Reply:
    parser: ReplyParser
    calls: int = 0
    begun: bool = False


class Chat(Exchange):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, body: ChatRequest) -> None:
        super().__init__(served, body)
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        limits = (
            body.max_completion_tokens,
            body.max_tokens,
            served.info.defaults.get("max_tokens"),
        )
        max_tokens = next((limit for limit in limits if limit is not None), None)
        params = self.sampling(
            max_tokens, logprobs=body.top_logprobs or 0 if body.logprobs else None
        )
        schemas, forced = self._callable(body)
        self._one_call = body.parallel_tool_calls is False or isinstance(
            body.tool_choice, NamedTool
        )

        variables = body.template_variables()
        if forced:  # a template that offers both forms should teach the one that is enforced
            variables.setdefault("tool_call_format", "json")
        text = served.template.render(
            [x.model_dump(warnings=False) for x in body.messages], body.tools, variables
        )
        tokenizer = served.tokenizer
        order = self.order(
            text, encode_prompt(served.info, tokenizer, text, bool(body.add_special_tokens)), params
        )

        if forced or (schemas and params.structured_outputs):
            start = "start: calls"
            if params.structured_outputs and not forced:
                start += f" | answer\nanswer: {rule_for(params.structured_outputs)}"
            rules = call_rules(schemas, not self._one_call, tokenizer)
            order = replace(order, grammar=f"{start}\n{rules}")
        phase = opening_phase(tokenizer, order.tokens, served.info.thinks or not order.grammar)
        tags = (THINK, THINK_END, *([CALL, CALL_END] if schemas else []))
        self.orders = [replace(order, kept_tokens=frozenset(tokenizer.ids_of(*tags)))]
        self._replies = [_Reply(ReplyParser(phase, schemas)) for _ in range(params.n)]

    def _callable(self, body: ChatRequest) -> tuple[dict[str, Any], bool]:
        """The schemas of the functions that may be called, and whether a call is required."""
        check_schema_size("tools", body.tools)
        schemas, choice = schemas_of(checks.items("tools", body.tools or [])), body.tool_choice
        if isinstance(choice, NamedTool):
            checks.one_of("the function in tool_choice", choice.function.name, schemas)
            return {choice.function.name: schemas[choice.function.name]}, True
        if choice == "required" and not schemas:
            raise ValueError('tool_choice "required" needs tools')
        if choice in (None, "auto") and schemas and not self.served.template.tags_calls:
            raise ValueError(
                "this model's chat template writes tool calls in a form that cannot be parsed; "
                'name a function in tool_choice, or use "required"'
            )
        return {} if choice == "none" else schemas, choice == "required"

    def describe(self, delta: Delta, streaming: bool) -> Json | None:
        reply = self._replies[delta.choice]
        message = self._message(reply, delta)
        if not message and self.is_silent(delta):
            return None
        if not reply.begun:  # sent with the first token, so that it cannot pass for one
            empty = "" if streaming or not message else None
            message, reply.begun = {"role": "assistant", "content": empty} | message, True
        for call in [] if streaming else message.get("tool_calls", []):
            del call["index"]
        choice: Json = {"delta" if streaming else "message": message, "logprobs": None}
        if delta.logprobs is not None:
            pairs = zip(delta.token_ids, delta.logprobs, strict=True)
            choice["logprobs"] = {"content": [self._position(*pair) for pair in pairs]}
        if reply.calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _message(self, reply: _Reply, delta: Delta) -> Json:
        message: Json = {}
        calls: dict[int, Json] = {}
        for kind, text in reply.parser.feed(delta.text, last=delta.finish_reason is not None):
            reply.calls += kind == "call"
            index = reply.calls - 1
            if kind in ("reasoning", "content"):
                message[kind] = message.get(kind, "") + text
            elif index and self._one_call:
                continue
            elif kind == "call":
                identity = {
                    "index": index,
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                }
                calls[index] = identity | {"function": {"name": text, "arguments": ""}}
            else:
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += text
        if "reasoning" in message:  # clients read one name or the other
            message["reasoning_content"] = message["reasoning"]
        return message | ({"tool_calls": list(calls.values())} if calls else {})

    def _position(self, token: int, entries: Logprobs) -> Json:
        def shown(token: int, entry: Logprob) -> Json:
            data = list(self.served.tokenizer.token_bytes(token))
            return {"token": entry.decoded_token, "logprob": finite(entry.logprob), "bytes": data}

        best = sorted(entries.items(), key=lambda x: x[1].rank)[: self.orders[0].params.logprobs]
        return shown(token, entries[token]) | {"top_logprobs": [shown(*pair) for pair in best]}
