"""The blocking batch interface."""

import itertools
import os
from collections import abc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, TypedDict, Unpack

from tqdm import tqdm

from .chat.public_tokenizer import PublicTokenizer
from .chat.turn import ChatTurn, ReplyRules
from .config import EngineConfig
from .engine.core import Engine
from .engine.open_requests import AnyRequest
from .engine.start import start_engine
from .engine.transcript import with_messages
from .engine.updates import Running
from .intake.checked import Checked, CheckedParams, CheckedRequest
from .intake.intake import CheckedChat, Intake
from .intake.per_prompt import PromptList, batch_of
from .journal.in_process import record_engine
from .journal.recorder import Recorder
from .loading.model import find_checkpoint
from .outputs import PoolingOutput, PoolingRequestOutput, RequestOutput, with_lists
from .params import LoRARequest, PoolingParams, PoolingTask, SamplingParams, with_defaults
from .util import checks
from .util.errors import EngineError, naming
from .vllm_options.requests import CHAT, GENERATE, POOL

GivenPrompt = str | list[int] | Mapping[str, Any]
Conversation = abc.Sequence[Mapping[str, Any]]
Params = SamplingParams | abc.Sequence[SamplingParams] | None
Loras = LoRARequest | abc.Sequence[LoRARequest | None] | None
Prompts = GivenPrompt | abc.Sequence[GivenPrompt]
Pooling = PoolingParams | abc.Sequence[PoolingParams] | None


class PoolingOptions(TypedDict, total=False):
    truncate_prompt_tokens: int | None  # overrides the value in the parameters
    priority: int | abc.Sequence[int] | None
    lora_request: Loras
    use_tqdm: bool


class LLM:
    """A model, by Hub id or folder. `docs/options.md` lists the options.

    Two LLMs with the same `fingerprint` give the same answer to the same seeded request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(options)
        checkpoint = find_checkpoint(model, config)
        self._recorder = Recorder.open(model, checkpoint, config)
        self.engine = start_engine(checkpoint, config)
        if self._recorder:
            record_engine(self.engine, self._recorder)
        self._ids = map(str, itertools.count())

    @property
    def fingerprint(self) -> str:
        return self.engine.info.fingerprint

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        priority: int | abc.Sequence[int] | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        **vllm_keywords: Any,
    ) -> list[RequestOutput]:
        """Complete each prompt. Nothing runs unless the whole batch is valid."""
        GENERATE.sift(vllm_keywords, {})
        batch = PromptList(batch_of(prompts), sampling_params, priority, lora_request)
        checked = batch.check(self.engine.intake_for, Intake.check, self.engine.intake.check_params)
        if self._recorder:
            checked = list(map(self._recorder.with_fork_noise, checked))
        return list(map(with_lists, self._run(checked, use_tqdm)))

    def chat(
        self,
        messages: Conversation | abc.Sequence[Conversation],
        sampling_params: Params = None,
        *,
        priority: int | abc.Sequence[int] | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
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
        rules = ReplyRules.of(tool_choice, checks.flag("parallel_tool_calls", parallel_tool_calls))
        chats: list[CheckedChat] = []

        def check(
            intake: Intake, messages: Any, params: CheckedParams, priority: int
        ) -> CheckedRequest:
            turn = ChatTurn(
                messages=messages,
                tools=tools,
                template=chat_template,
                template_variables=variables,
                continue_final_message=continue_final_message,
                # A structured output is all of the text, unless calls were asked for.
                reply=None if params.constraint and tool_choice is None else rules,
                shows_tags=False,
            )
            chat = intake.check_chat(turn, params, priority)
            if self._recorder:
                chat = replace(chat, request=self._recorder.with_fork_noise(chat.request))
            chats.append(chat)
            return chats[-1].request

        conversations = PromptList(batch, sampling_params, priority, lora_request)
        checked = conversations.check(
            self.engine.intake_for, check, self.engine.intake.check_params
        )
        outputs = map(with_lists, self._run(checked, use_tqdm))
        return [
            with_messages(self.engine.intake, *pair) for pair in zip(outputs, chats, strict=True)
        ]

    def embed(
        self, prompts: Prompts, pooling_params: Pooling = None, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput]:
        """Embed each prompt. Each output has `outputs.embedding`."""
        return self.encode(prompts, pooling_params, pooling_task="embed", **options)

    def classify(
        self, prompts: Prompts, pooling_params: Pooling = None, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput]:
        """Classify each prompt. Each output has `outputs.probs`."""
        return self.encode(prompts, pooling_params, pooling_task="classify", **options)

    def reward(
        self, prompts: Prompts, pooling_params: Pooling = None, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput]:
        """Run a reward model.

        `outputs.data` has a row of logits for each token that the model's head reads.
        """
        task = self.engine.info.pooling.tasks[-1]
        outputs = self._pool(batch_of(prompts), pooling_params, task, raw=True, **options)
        rows = (x.outputs.data.reshape(-1, x.outputs.data.shape[-1]) for x in outputs)
        return [
            replace(x, outputs=PoolingOutput(data)) for x, data in zip(outputs, rows, strict=True)
        ]

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Pooling = None,
        *,
        pooling_task: PoolingTask | None = None,
        **options: Unpack[PoolingOptions],
    ) -> list[PoolingRequestOutput]:
        """Run any pooling task, by default the model's own. Each output has `outputs.data`."""
        return self._pool(batch_of(prompts), pooling_params, pooling_task, **options)

    def score(
        self,
        query: str | abc.Sequence[str],
        documents: str | abc.Sequence[str],
        pooling_params: PoolingParams | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        use_tqdm: bool = True,
        **vllm_keywords: Any,
    ) -> list[PoolingRequestOutput]:
        """Score one query against each document, or a query for each.

        Each output has `outputs.score`.
        """
        POOL.sift(vllm_keywords, {})
        params = _adjusted(pooling_params, truncate_prompt_tokens)
        intake, _held = self.engine.intake_for(lora_request)
        scoring = intake.pooling.check_scoring(query, documents, params, priority)
        outputs = self._run_pooling(scoring.requests, use_tqdm)
        scores = scoring.scores([output.outputs.data for output in outputs])
        return [
            PoolingRequestOutput(
                request_id="_".join(outputs[i].request_id for i in indices),
                outputs=PoolingOutput(score),
                prompt_token_ids=[token for i in indices for token in outputs[i].prompt_token_ids],
                num_cached_tokens=sum(outputs[i].num_cached_tokens for i in indices),
                fingerprint=outputs[indices[0]].fingerprint,
            )
            for indices, score in zip(scoring.sources, scores, strict=True)
        ]

    @property
    def llm_engine(self) -> Engine:
        """vLLM's name for `engine`."""
        return self.engine

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self.engine.intake.tokenizer, self.engine.intake.template)

    def get_default_sampling_params(self) -> SamplingParams:
        """The sampling parameters of a request that gives none."""
        return SamplingParams(**with_defaults(self.engine.info.defaults, {}))

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix and image.

        Returns True, since it cannot fail as vLLM's can.
        """
        self.engine.reset_prefix_cache()
        return True

    def update_weights(self, weights: Any, running: Running = "wait") -> None:
        """Replace some or all tensors, from (name, tensor) pairs, a dict or a folder.

        After any error, the old weights stay whole. `running` says what becomes of open requests.
        """
        self.engine.updates.update_weights(weights, running)

    def sleep(self, level: int = 1) -> None:
        """Free the cache, and at level 2 the weights too."""
        self.engine.updates.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self.engine.updates.wake_up(tags)

    def close(self) -> None:
        """Stop the threads and free the weights and the cache."""
        self.engine.close()
        if self._recorder:
            self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(
        self,
        batch: list[Any],
        params: Pooling,
        task: PoolingTask | None,
        *,
        raw: bool = False,
        truncate_prompt_tokens: int | None = None,
        priority: Any = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        **vllm_keywords: Any,
    ) -> list[PoolingRequestOutput]:
        POOL.sift(vllm_keywords, {})
        pooling = self.engine.intake.pooling

        def check_params(given: Any) -> PoolingParams:
            return pooling.check_params(_adjusted(given, truncate_prompt_tokens, raw), task)

        def check(intake: Intake, prompt: Any, checked: PoolingParams, priority: int) -> Checked:
            return intake.pooling.check(prompt, checked, priority)

        prompts = PromptList(batch, params, priority, lora_request)
        checked = prompts.check(self.engine.intake_for, check, check_params)
        return self._run_pooling(checked, use_tqdm)

    def _run_pooling(
        self, checked: abc.Sequence[Checked], use_tqdm: bool
    ) -> list[PoolingRequestOutput]:
        outputs = self._run(checked, use_tqdm)
        for index, output in enumerate(outputs):
            if output.error:
                raise EngineError(f"prompt {index}: {output.error}")
        return outputs

    def _run(self, checked: abc.Sequence[Checked], use_tqdm: bool) -> list[Any]:
        ids = (one for one in self._ids if not self.engine.has_request(one))
        requests: list[AnyRequest] = []
        for index, one in enumerate(checked):
            with naming("prompt", index, len(checked)):
                requests.append(self.engine.build(next(ids), one))
        pending, outputs = {request.id for request in requests}, {}
        try:
            self.engine.submit(requests)
            with tqdm(total=len(requests), desc="Prompts", disable=not use_tqdm) as bar:
                while pending:
                    for output in self.engine.step_for(pending):
                        outputs[output.request_id] = output
                        pending.remove(output.request_id)
                        bar.update()
        finally:
            self.engine.abort_request(pending)
        return [outputs[request.id] for request in requests]


def _adjusted(params: Any, truncate_prompt_tokens: int | None, raw: bool = False) -> PoolingParams:
    """Pooling parameters with a method's keywords applied.

    `raw` turns the activation off, unless the parameters ask for it.
    """
    if not isinstance(params, PoolingParams | None):
        checks.refuse("pooling_params", "a PoolingParams", params)
    adjusted = params.clone() if params else PoolingParams()
    if truncate_prompt_tokens is not None:
        adjusted.truncate_prompt_tokens = truncate_prompt_tokens
    if raw and adjusted.use_activation is None:
        adjusted.use_activation = False
    return adjusted
