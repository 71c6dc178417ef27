"""Answers Inspect's requests with the server's own handler, without a socket."""

import contextlib
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from inspect_ai.log._samples import sample_active
from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelCall, ModelOutput
from inspect_ai.model import _openai as convert
from inspect_ai.tool import ToolChoice, ToolInfo
from openai.types.chat import ChatCompletion

from ..config import EngineConfig
from ..intake.seeds import derived_seed
from ..server.api.encoding import Json
from ..server.api.table import BATCH_APIS
from ..server.errors import EXPECTED, checking_request, explain
from ..server.handler import Handler
from ..server.options import ServerOptions
from ..worker.service import Service

ROUTE = "/v1/chat/completions"
CONNECTIONS = 64
MAX_TOKENS = 2048  # Inspect's own default for local models


class Samebits(ModelAPI):
    """A model in a process of its own. Model arguments are `LLM`'s options."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        **options: Any,
    ) -> None:
        if base_url:
            raise ValueError(f"for a server, use the model vllm/{model_name} with that base URL")
        super().__init__(model_name)
        self._service = Service(model_name, EngineConfig.from_options(options), None)
        self._handler = Handler.of(self._service, ServerOptions().named(model_name))
        self._asked = WeakKeyDictionary[Any, Counter[str]]()  # each sample's conversations so far
        self._asked_outside = Counter[str]()

    def close(self) -> None:
        self._service.close()

    def max_connections(self) -> int:
        return CONNECTIONS

    def connection_key(self) -> str:
        return self.model_name

    def max_tokens(self) -> int:
        return MAX_TOKENS

    async def tokenize(self, text: str) -> list[int]:
        return self._service.processor.tokenizer.encode(text, add_special_tokens=False)

    async def count_text_tokens(self, text: str) -> int:
        return len(await self.tokenize(text))

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> tuple[ModelOutput | Exception, ModelCall]:
        body = await self._body(input, tools, tool_choice, config)
        api = BATCH_APIS[ROUTE]
        self._service.engine.listen()
        try:
            with contextlib.ExitStack() as cleanup:
                with checking_request():
                    checked = api.body_type.model_validate(body)
                reply = await self._handler.whole(api, checked, cleanup)
        except EXPECTED as cause:
            error = explain(cause)
            call = ModelCall.create(body, reply := error.body(ROUTE), convert.openai_media_filter)
            if reply["error"]["code"] == "context_length_exceeded":
                overflow = ModelOutput.from_content(self.model_name, error.message, "model_length")
                return overflow, call
            return ValueError(error.message), call
        completion = ChatCompletion.construct(**reply)
        choices = convert.chat_choices_from_openai(completion, tools)
        output = convert.model_output_from_openai(completion, choices)
        output.metadata = {"fingerprint": reply["system_fingerprint"], "seed": body["seed"]}
        return output, ModelCall.create(body, reply, convert.openai_media_filter)

    async def _body(
        self,
        messages: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> Json:
        body = convert.openai_completion_params(self.model_name, config, bool(tools))
        body["messages"] = [await _message(message) for message in messages]
        if tools:
            body["tools"] = convert.openai_chat_tools(tools)
            body["tool_choice"] = convert.openai_chat_tool_choice(tool_choice)
        if config.top_k is not None:
            body["top_k"] = config.top_k
        body["seed"] = self._seed(config.seed, repr(body["messages"]))
        return body | body.pop("extra_body", {})

    def _seed(self, given: int | None, conversation: str) -> int:
        """A seed for this sample, this epoch and this repeat of a conversation, in any order."""
        base = (self._service.config.seed or 0) if given is None else given
        sample, key = sample_active(), str(derived_seed(conversation))
        asked = self._asked.setdefault(sample, Counter()) if sample else self._asked_outside
        asked[key] += 1
        place = (sample.sample.id, sample.epoch) if sample else ()
        return derived_seed(base, *place, asked[key])


async def _message(message: ChatMessage) -> Json:
    """A message as the chat route takes it. Inspect's own form would add tags and line breaks."""
    converted: Any = await convert.openai_chat_message(message)
    if message.role != "assistant" or isinstance(message.content, str):
        return converted
    thoughts = "".join(part.reasoning for part in message.content if part.type == "reasoning")
    return converted | {"content": message.text, "reasoning": thoughts or None}
