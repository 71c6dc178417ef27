"""lm-evaluation-harness's model `samebits`.

The harness finds no plug-ins by itself, so run its command as `python -m samebits.lm_eval`. In
Python, importing this module registers the model.
"""

import itertools
from collections import Counter, abc
from collections.abc import Iterator
from typing import Any

import lm_eval.models  # noqa: F401  (its own models register only while the registry is empty)
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from .intake.seeds import derived_seed
from .llm import LLM
from .outputs import RequestOutput
from .params import SamplingParams, with_defaults
from .version import VERSION

WINDOW = 512  # requests that are open at once, which bounds the memory of their logprobs
SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0, temperature=0)


@register_model("samebits")
class Samebits(TemplateLM):
    """A model that follows the `hf` model's conventions. Other keywords are `LLM`'s options."""

    def __init__(
        self,
        pretrained: str,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        seed: int = 1234,
        device: str | None = None,
        batch_size: object = None,  # the engine batches by itself
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # The harness says "cuda:0" unless it is told otherwise, even where there is no GPU.
        self.llm = LLM(pretrained, **options | ({"device": "cpu"} if device == "cpu" else {}))
        self.tokenizer: Any = self.llm.get_tokenizer()
        # The harness's length leaves out the last token that it scores.
        longest = self.llm.engine.info.capacity - 1
        self.max_length, self.max_gen_toks = min(max_length or longest, longest), max_gen_toks
        self._name, self._seed, self._think_end = str(pretrained), seed, think_end_token
        self._adds_bos, self._prefix = add_bos_token, prefix_token_id
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        choices = (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id)
        return next(token for token in choices if token is not None)

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def get_model_info(self) -> dict[str, str]:
        """What the harness adds to the `config` of its results."""
        return {"samebits_fingerprint": self.llm.fingerprint, "samebits_version": VERSION}

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._variables,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode([self.prefix_token_id]))
            add_special_tokens = not has_bos and self._adds_bos is not False
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if any(len(continuation) > self.max_length for *_, continuation in requests):
            raise ValueError(f"a continuation is longer than the {self.max_length} tokens that fit")
        prompts = [(context + rest)[-self.max_length - 1 :] for _, context, rest in requests]
        results = [(0.0, True)] * len(requests)
        for index, output in self._run(prompts, [SCORING] * len(prompts), disable_tqdm):
            key, _, continuation = requests[index]
            positions: Any = output.prompt_logprobs
            scored = positions[len(positions) - len(continuation) :]
            scores = [entries[token] for entries, token in zip(scored, continuation, strict=True)]
            results[index] = sum(x.logprob for x in scores), all(x.rank == 1 for x in scores)
            if key:
                self.cache_hook.add_partial("loglikelihood", key, results[index])
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            tokens, prefix = self.tok_encode(text), self.prefix_token_id
            pairs = get_rolling_token_windows(tokens, prefix, self.max_length, context_len=1)
            return [(None, *make_disjoint_window(pair)) for pair in pairs]

        each = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*each)), disable_tqdm))
        return [sum(x for x, _ in itertools.islice(scores, len(text))) for text in each]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, params, stops = [], [], []
        repeats = Counter[tuple[Any, ...]]()
        for request in requests:
            context = request.args[0]
            given = normalize_gen_kwargs(request.args[1], self.max_gen_toks)
            repeats[item := (request.task_name, request.doc_id, request.idx)] += 1
            seed = derived_seed(given.pop("seed", self._seed), *item, repeats[item])
            stops.append([stop for stop in given.pop("until") if stop])
            if (room := self.max_length - given["max_gen_toks"]) < 1:
                raise ValueError(f"max_gen_toks must be less than max_length, {self.max_length}")
            prompts.append(self.tok_encode(context)[-room:] or [self.prefix_token_id])
            # A stop text may also occur within reasoning, where it must not end the answer.
            params.append(self._sampling(given, seed, [] if self._think_end else stops[-1]))
        texts = [""] * len(requests)
        for index, output in self._run(prompts, params, disable_tqdm):
            text = postprocess_generated_text(output.outputs[0].text, stops[index], self._think_end)
            self.cache_hook.add_partial("generate_until", requests[index].args, text)
            texts[index] = text
        return texts

    def _sampling(self, given: dict[str, Any], seed: int, stops: list[str]) -> SamplingParams:
        """A task's settings, with the model's own defaults for the others."""
        given = dict(given)
        if given.pop("num_beams", 1) != 1:
            raise ValueError("num_beams must be 1, since samebits has no beam search")
        if not given.pop("do_sample"):
            given["temperature"] = 0
        given |= {"max_tokens": given.pop("max_gen_toks"), "stop": stops, "seed": seed}
        return SamplingParams(**with_defaults(self.llm.engine.info.defaults, given))

    def _run(
        self, prompts: list[list[int]], params: abc.Sequence[SamplingParams], disable_tqdm: bool
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Each prompt's index and output. Prompts that begin alike run together."""
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        with tqdm(total=len(order), desc="Running requests", disable=disable_tqdm) as bar:
            for start in range(0, len(order), WINDOW):
                indices = order[start : start + WINDOW]
                some = [prompts[i] for i in indices], [params[i] for i in indices]
                for index, output in zip(
                    indices, self.llm.generate(*some, use_tqdm=False), strict=True
                ):
                    if output.outputs[0].finish_reason == "error":
                        raise ValueError(output.outputs[0].stop_reason)
                    yield index, output
                bar.update(len(indices))


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
