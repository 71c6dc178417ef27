"""A Messages body, as a turn."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from ....chat.capabilities import effort_variables
from ....chat.turn import ChatTurn, ReplyRules
from ....journal.stored import Store
from ....params import SamplingParams
from ....util import checks
from ....util.fields import Count
from ...errors import ApiError
from ...limits import MAX_MESSAGES
from ..bodies import Tolerant
from ..encoding import Json
from ..events import EventRequest, function_tool, within_limits
from ..forms import ResponseFormat
from ..generation import Stops
from .blocks import Content, Message, add_message

# Tools that Anthropic's servers run. Clients add them unasked, so they are passed over.
HOSTED_TOOLS = re.compile("web_search|web_fetch|code_execution|advisor|tool_search|mcp_|wait_")


class Tool(Tolerant):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        if self.input_schema is None and self.type not in (None, "custom"):
            raise ValueError(
                f"a tool of type {str(self.type)[:100]!r} is not supported; describe it as a "
                "custom tool, with an input_schema"
            )
        name = checks.text("a tool's name", self.name)
        return function_tool(name, self.description, self.input_schema, self.strict)


class ToolChoice(Tolerant):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def rules(self) -> ReplyRules:
        if self.type == "tool":
            return ReplyRules(function=checks.text("tool_choice.name", self.name))
        choice = "required" if self.type == "any" else self.type
        return ReplyRules.of(choice, not self.disable_parallel_tool_use)


class Thinking(Tolerant):
    type: str
    budget_tokens: Count | None = None


class OutputConfig(Tolerant):
    effort: str | None = None
    format: ResponseFormat | None = None


class Thread(Tolerant):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class CountRequest(EventRequest):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    system: Content | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the older name of output_config.format
    cache_control: Any = None
    context_management: Any = None
    thread: Thread | None = None

    def with_history(self, store: Store | None) -> Self:
        """The body with its thread's system prompt, tools and messages.

        Anthropic's SDK knows these errors' codes, and then sends the whole conversation again.
        """
        if self.thread and not store:
            message = "a batch stores nothing; send the whole conversation, without thread"
            raise ApiError(400, message, "thread", "thread_unsupported_request")
        if not (store and self.thread and self.thread.type == "continue"):
            return self
        name = checks.text("thread.previous_message_id", self.thread.previous_message_id)
        if (held := store.get("thread", name)) is None:
            message = f"no thread ends at {name[:200]!r}: it is unknown, or has been evicted"
            raise ApiError(404, message, "thread", "thread_not_found")
        given = self.thread_fields()
        if changed := [x for x in ("system", "tools") if given.get(x) and given[x] != held.get(x)]:
            message = f"a thread keeps the {' and '.join(changed)} that it was created with"
            raise ApiError(400, message, "thread", "thread_fingerprint_mismatch")
        held["messages"] = within_limits(held["messages"] + given["messages"])
        whole = CountRequest.model_validate(held)
        return self.model_copy(update={name: getattr(whole, name) for name in held})

    def thread_fields(self) -> Json:
        fields = {"system", "tools", "messages"}
        return self.model_dump(include=fields, exclude_unset=True, warnings=False)

    def turn(self) -> ChatTurn:
        messages: list[Json] = []
        for message in [Message(role="system", content=self.system or []), *self.messages]:
            add_message(messages, message)
        last = messages[-1] if messages else {}
        return ChatTurn(
            messages=messages,
            tools=[
                x.as_function() for x in self.tools or () if not HOSTED_TOOLS.match(x.type or "")
            ],
            template_variables=self._variables() | (self.chat_template_kwargs or {}),
            add_special_tokens=bool(self.add_special_tokens),
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
            reply=(self.tool_choice or ToolChoice()).rules(),
        )

    def _variables(self) -> Json:
        variables = effort_variables(self.output_config.effort if self.output_config else None)
        variables.pop("enable_thinking", None)  # here an effort does not imply thinking
        if self.thinking and self.thinking.type in ("enabled", "disabled"):
            variables["enable_thinking"] = self.thinking.type == "enabled"
        return variables


class MessagesRequest(CountRequest):
    max_tokens: Count
    stop_sequences: Stops | None = None

    def token_limits(self) -> tuple[int | None, ...]:
        return (self.max_tokens,)

    def sampling(self, defaults: dict[str, Any], **resolved: Any) -> SamplingParams:
        if self.stop_sequences:
            resolved["stop"] = self.stop_sequences
        if self.thinking and self.thinking.budget_tokens is not None:
            resolved["thinking_token_budget"] = self.thinking.budget_tokens
        return super().sampling(defaults, **resolved)

    def own_form(self) -> tuple[str, Json] | None:
        form = (self.output_config.format if self.output_config else None) or self.output_format
        return ("output_config.format", form.form()) if form and form.type != "text" else None
