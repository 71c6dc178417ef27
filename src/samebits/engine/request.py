"""A request that generates: its sequences, its choices and its output."""

import time
from array import array
from collections import abc
from dataclasses import dataclass

from ..backends.draws import Score
from ..backends.specs import Adapter
from ..config import EngineConfig
from ..grammars.compiler import CompiledGrammar
from ..intake.checked import CheckedRequest, ModelInfo
from ..outputs import (
    Logprob,
    Logprobs,
    RequestOutput,
    View,
)
from ..params import RequestOutputKind
from ..scheduling.cache.keys import key_root, private_root
from ..scheduling.sequence import ExitRule, Sequence
from ..storage.snapshots import Snapshot
from ..text.tokenizer import Tokenizer
from .generating_choice import GeneratingChoice


@dataclass(frozen=True, kw_only=True)
class ResumeState:
    """The point where an engine takes over a request, and where it hands the request on.

    By default one engine runs the whole request.
    """

    history: tuple[list[tuple[int, int]], ...] = ()  # each choice's (token, depth) pairs so far
    snapshot: Snapshot | None = None  # the prompt's cache; any missing part is recomputed
    prefill_only: bool = False  # stop at each choice's first token, and leave a snapshot
    first_choice: int = 0  # the index whose noise the first choice gets


class Request:
    """A request in the engine. One of its choices computes the prompt, and the others share it."""

    def __init__(
        self,
        request_id: str,
        checked: CheckedRequest,
        info: ModelInfo,
        config: EngineConfig,
        tokenizer: Tokenizer,
        grammar: CompiledGrammar | None,
        resume: ResumeState,
        adapter: Adapter | None,
    ) -> None:
        self.id, self.checked, self.tokenizer = request_id, checked, tokenizer
        self.fingerprint: str | None = None  # of the request's latest step
        self.arrived = time.monotonic()
        self.first_token_at: float | None = None
        self.prefill_only, self._has_reported = resume.prefill_only, False
        self.first_choice = resume.first_choice
        self.snapshot = resume.snapshot  # a cache that is entering or leaving the engine
        params, length = checked.params, len(checked.tokens)
        root, cacheable = key_root(checked.cache_salt, checked.adapter), info.max_model_len
        if not config.enable_prefix_caching:
            # Choices still share their prompt, under keys that no other request can make.
            root, cacheable = private_root(), length if params.n > 1 else 0
        rule = ExitRule(params.min_loops, params.max_loops or info.num_loops, params.exit_threshold)
        prompt = array("i", checked.tokens)
        longest_output = 1 if checked.scores_only else params.max_tokens or info.capacity
        sequences = [
            Sequence(
                request_id=request_id,
                tokens=prompt[:],
                depths=array("i", [info.num_loops]) * length,
                max_len=min(length + longest_output, info.capacity),
                rule=rule,
                priority=checked.priority if config.scheduling_policy == "priority" else 0,
                key_root=root,
                cacheable=cacheable,
                adapter=adapter,
                tiles=checked.tiles,
                has_two_way_prompt=info.traits.has_two_way_prompt,
            )
            for _ in range(params.n)
        ]
        sequences[0].hash_prompt(config.block_size)
        self.choices = [
            GeneratingChoice(self, i, seq, info, grammar) for i, seq in enumerate(sequences)
        ]
        for choice, pairs in zip(self.choices, resume.history or [[]] * params.n, strict=True):
            choice.replay(pairs)
        if self.finished:
            raise ValueError("every choice has ended, so there is nothing to resume")
        # The shortest choice leads, since only a choice that has not begun needs prompt logprobs.
        unfinished = (choice.seq for choice in self.choices if not choice.done)
        self.leader, *followers = sorted(unfinished, key=lambda seq: len(seq.tokens))
        self.leader.followers = followers
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None and len(self.leader.tokens) == length:
            self.leader.first_wanted, self.prompt_logprobs = 0, [None]
            self.leader.scored_top = params.prompt_logprobs
            self.snapshot = None  # a snapshot holds no prompt logprobs

    @property
    def finished(self) -> bool:
        return all(choice.done for choice in self.choices)

    @property
    def has_output(self) -> bool:
        """Whether a step that adds a token to this request returns its output."""
        return self.finished or self.checked.params.output_kind != RequestOutputKind.FINAL_ONLY

    def take_snapshot(self) -> Snapshot | None:
        snapshot, self.snapshot = self.snapshot, None
        return snapshot

    def output(self) -> RequestOutput:
        is_delta = self.checked.params.output_kind == RequestOutputKind.DELTA
        scores = None if is_delta and self._has_reported else self.prompt_logprobs
        self._has_reported = True
        return RequestOutput(
            request_id=self.id,
            prompt=self.checked.text,
            prompt_token_ids=View(self.checked.tokens),
            prompt_logprobs=None if scores is None else View(scores),
            num_cached_tokens=self.leader.cached or 0,
            seed=self.checked.seed,
            noise_key=self.checked.noise_key,
            lora_request=self.checked.lora_request,
            finished=self.finished,
            outputs=[choice.output(is_delta) for choice in self.choices],
            fingerprint=self.fingerprint,
        )

    def logprobs(self, token: int, score: Score, listed: abc.Sequence[Score] = ()) -> Logprobs:
        text = self.tokenizer.token_text
        entries = {token: Logprob(score.logprob, score.rank, text(token))}
        for rank, (other, logprob) in enumerate(
            zip(score.top_tokens, score.top_logprobs, strict=True), 1
        ):
            entries[other] = Logprob(logprob, rank, text(other))
        for other, found in zip(self.checked.params.logprob_token_ids or (), listed, strict=False):
            entries[other] = Logprob(found.logprob, found.rank, text(other))
        return entries
