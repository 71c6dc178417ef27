"""The blocking batch interface."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tqdm import tqdm

from .checkpoints.base import Checkpoint
from .config import EngineConfig
from .engine.core import Engine
from .engine.request import Request
from .engine.startup import load
from .outputs import RequestOutput, with_lists
from .params import SamplingParams
from .util import checks

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, by Hub id or folder. `docs/python.md` lists the options.

    Two LLMs with the same `fingerprint` give the same answer to the same seeded request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(options)
        loaded = load(Checkpoint(model, config.revision), config)
        self.fingerprint = loaded.info.fingerprint
        self.engine = Engine(loaded)
        self._tokenizer, self._template = loaded.tokenizer, loaded.template
        self._ids = map(str, itertools.count())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete each prompt. Nothing runs unless the whole batch is valid."""
        batch = (
            [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
        )
        params = _one_each("sampling_params", sampling_params, len(batch))
        priorities = _one_each("priority", 0 if priority is None else priority, len(batch))
        engine, requests = self.engine, []
        ids = (one for one in self._ids if one not in engine._requests)
        for index, request in enumerate(zip(batch, params, priorities, strict=True)):
            try:
                requests.append(engine._build(next(ids), engine._check(*request)))
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}" if len(batch) > 1 else error) from None
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] | None = None,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several, through the model's chat template."""
        batch = checks.items("messages", messages)
        if not batch or isinstance(batch[0], Mapping):
            batch = [batch]
        prompts = [self._render(one, tools, chat_template_kwargs) for one in batch]
        return self.generate(prompts, sampling_params, priority=priority, use_tqdm=use_tqdm)

    def reset_prefix_cache(self) -> None:
        self.engine._reset_prefix_cache()

    def close(self) -> None:
        """Stop the threads and free the weights and the cache."""
        self.engine._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _render(self, messages: Any, tools: Any = None, variables: Any = None) -> Prompt:
        text = self._template.render(messages, tools, variables)
        # The template writes its own special tokens; adding the tokenizer's would double BOS.
        return {"prompt": text, "prompt_token_ids": self._tokenizer.encode(text, False)}

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        engine = self.engine
        ids: dict[str, RequestOutput | None] = {}
        try:
            with engine._lock:
                for request in requests:
                    ids[request.id] = None
                    engine._submit(request)
            with tqdm(total=len(requests), desc="Prompts", disable=not use_tqdm) as bar:
                left = len(requests)
                while left:
                    with engine._lock:  # outputs of anybody else's requests stay for them
                        engine._advance()
                        done = [x for x, news in engine._news.items() if x in ids and news.finished]
                        ids.update((x.request_id, with_lists(x)) for x in engine._collect(done))
                        left -= len(done)
                        if left and not done and not engine._scheduler.has_work():
                            raise RuntimeError(
                                "requests of this batch were taken by another caller"
                            )
                    if done:
                        bar.update(len(done))
        finally:
            engine.abort_request([one for one, output in ids.items() if output is None])
        return [output for output in ids.values() if output]


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [value] * count
    if len(values := list(value)) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} prompts")
    return values
