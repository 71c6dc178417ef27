"""The blocking batch interface."""

import itertools
import os
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from .chat.public_tokenizer import PublicTokenizer
from .chat.turn import ChatTurn
from .compat.requests import CHAT, GENERATE
from .config import EngineConfig
from .engine.core import Engine
from .engine.intake import CheckedParams, CheckedRequest
from .engine.processor import open_checkpoint
from .engine.request import Request
from .engine.startup import load
from .outputs import RequestOutput, with_lists
from .params import SamplingParams
from .util import checks

Prompt = str | list[int] | Mapping[str, Any]
Conversation = abc.Sequence[Mapping[str, Any]]
Params = SamplingParams | abc.Sequence[SamplingParams] | None


class LLM:
    """A model, by Hub id or folder. `docs/options.md` lists the options.

    Two LLMs with the same `fingerprint` give the same answer to the same seeded request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(options)
        self.engine = Engine(load(open_checkpoint(model, config), config))
        self.fingerprint = self.engine.info.fingerprint
        self._ids = map(str, itertools.count())

    def generate(
        self,
        prompts: Prompt | abc.Sequence[Prompt],
        sampling_params: Params = None,
        *,
        priority: int | abc.Sequence[int] | None = None,
        use_tqdm: bool = True,
        **vllm_keywords: Any,
    ) -> list[RequestOutput]:
        """Complete each prompt. Nothing runs unless the whole batch is valid."""
        GENERATE.sift(vllm_keywords, {})
        batch = (
            [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
        )
        if batch and isinstance(batch[0], Integral):
            batch = [batch]
        requests = self._build(self.engine.intake.check, batch, sampling_params, priority)
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | abc.Sequence[Conversation],
        sampling_params: Params = None,
        *,
        priority: int | abc.Sequence[int] | None = None,
        use_tqdm: bool = True,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **vllm_keywords: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several, through the model's chat template."""
        CHAT.sift(vllm_keywords, {})
        variables = chat_template_kwargs
        if add_generation_prompt is not None:
            checks.flag("add_generation_prompt", add_generation_prompt)
            variables = {"add_generation_prompt": add_generation_prompt, **(variables or {})}
        batch = checks.items("messages", messages)
        if not batch or isinstance(batch[0], Mapping):
            batch = [batch]

        def check(messages: Any, params: CheckedParams, priority: int) -> CheckedRequest:
            turn = ChatTurn(
                messages=messages,
                tools=tools,
                template=chat_template,
                template_variables=variables,
                continue_final_message=continue_final_message,
            )
            return self.engine.intake.check_chat(turn, params, priority).request

        return self._run(self._build(check, batch, sampling_params, priority), use_tqdm)

    @property
    def llm_engine(self) -> Engine:
        """vLLM's name for `engine`."""
        return self.engine

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self.engine.intake.tokenizer, self.engine.intake.template)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of a request that gives none."""
        return SamplingParams(**self.engine.info.defaults)

    def reset_prefix_cache(self) -> bool:
        """Returns True, since it cannot fail as vLLM's can."""
        self.engine.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Stop the threads and free the weights and the cache."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build(
        self, check: Callable[..., CheckedRequest], batch: list[Any], params: Any, priority: Any
    ) -> list[Request]:
        params = _one_each("sampling_params", params, len(batch))
        priorities = _one_each("priority", 0 if priority is None else priority, len(batch))
        ids = (one for one in self._ids if not self.engine.has_request(one))
        requests = []
        checked: dict[int, CheckedParams] = {}  # once for all the prompts that share them
        for index, (prompt, own, urgency) in enumerate(zip(batch, params, priorities, strict=True)):
            try:
                if id(own) not in checked:
                    checked[id(own)] = self.engine.intake.check_params(own)
                request = check(prompt, checked[id(own)], urgency)
                requests.append(self.engine.build(next(ids), request))
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}" if len(batch) > 1 else error) from None
        return requests

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        pending, outputs = {request.id for request in requests}, {}
        try:
            self.engine.submit(requests)
            with tqdm(total=len(requests), desc="Prompts", disable=not use_tqdm) as bar:
                while pending:
                    for output in self.engine.step_for(pending):
                        outputs[output.request_id] = with_lists(output)
                        pending.remove(output.request_id)
                        bar.update()
        finally:
            self.engine.abort_request(pending)
        return [outputs[request.id] for request in requests]


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [value] * count
    if len(values := list(value)) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} prompts")
    return values
