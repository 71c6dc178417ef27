"""The whole job: answer the prompts, fit a head to the answers, and save it."""

import contextlib
import hashlib
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from ..config import EngineConfig, SpeculativeConfig
from ..engine.start import start_engine
from ..execution.runner import Runner
from ..loading.heads import require_tappable
from ..loading.model import find_checkpoint
from ..util import checks
from .answers import Answer, embedding_rows, record_answers, unembedding_rows
from .fitting import Agreement, Fitter, Tables, batches_of
from .network import Network, head_config
from .prompts import Prompt, read_prompts
from .workspace import Workspace, replacing

HELD_OUT_EVERY = 50  # one answer in so many is kept out of training, to measure the head


class Options(NamedTuple):
    epochs: int
    max_tokens: int
    draft_vocab_size: int
    keep_answers: bool


class Trained(NamedTuple):
    positions: int  # of the answers that it was trained on
    agreement: Agreement


def train_head(
    model: str, file: Path, head: Path, options: Options, config: EngineConfig
) -> Trained:
    for name, least in (("epochs", 1), ("max_tokens", 2), ("draft_vocab_size", 2)):
        checks.integer(name, getattr(options, name), least)
    prompts = read_prompts(file)
    with contextlib.closing(Workspace(head)) as workspace:
        lengths, tables, settings, device = _gather(model, prompts, workspace, options, config)
        held_out = {path: lengths.pop(path) for path in list(lengths)[::HELD_OUT_EVERY]}
        fitter = Fitter(
            settings, tables, Answer.read(max(lengths, key=lengths.__getitem__)), device
        )
        fitter.fit(batches_of(lengths, options.epochs), workspace.checkpoint)
        _save(head, settings, fitter.network, tables)
        trained = Trained(sum(lengths.values()), fitter.measure(batches_of(held_out, 1)))
        if not options.keep_answers:
            workspace.delete()
    return trained


def _gather(
    model: str, prompts: list[Prompt], workspace: Workspace, options: Options, config: EngineConfig
) -> tuple[dict[Path, int], Tables, dict[str, Any], str]:
    """Do all that needs the model, which is then unloaded.

    Returns each answer's positions, the target's tables, the head's config, and the device.
    """
    plain = SpeculativeConfig(method="none")
    config = replace(config, speculative_config=plain, enable_prefix_caching=False)
    with contextlib.closing(start_engine(find_checkpoint(model, config), config)) as engine:
        runner = engine.parts.executor.runner
        count = len(require_tappable(runner.model).layers)
        layers = tuple(sorted({min(2, count - 1), count // 2, count - 1}))
        requests = {
            workspace.answer(index): prompt.check(engine.intake, index, options.max_tokens)
            for index, prompt in enumerate(prompts)
        }
        digest = hashlib.sha256(json.dumps([x.fields for x in prompts]).encode()).hexdigest()
        asked = {"input file": digest, "--max-tokens": options.max_tokens}
        workspace.claim({"model": engine.info.fingerprint} | asked)
        record_answers(engine, layers, requests)
        lengths, tables = _survey(list(requests), runner, options.draft_vocab_size)
        settings = head_config(runner.trace.hidden, runner.vocab, len(tables.draft_tokens), layers)
        has_gpu = runner.backend.name == "cuda" and torch.cuda.is_available()
        return lengths, tables, settings, "cuda" if has_gpu else "cpu"


def _survey(paths: list[Path], runner: Runner, vocab: int) -> tuple[dict[Path, int], Tables]:
    """The positions of each answer that can teach something, and the tables for their tokens.

    The head's vocabulary is the answers' commonest tokens.
    """
    lengths, seen, answered = {}, set[int](), Counter[int]()
    for path in paths:
        if len((answer := Answer.read(path)).hidden):
            lengths[path] = len(answer.tapped)
            seen.update(answer.tokens.tolist())
            answered.update(answer.tokens[answer.prompt_length :].tolist())
    if len(lengths) < 2:
        raise ValueError(
            "the model ended nearly every answer at once, so there is nothing to learn"
        )
    drafted = sorted(token for token, _ in answered.most_common(vocab))
    return lengths, Tables(
        embedded_tokens=torch.tensor(sorted(seen)),
        embedding=embedding_rows(runner, sorted(seen)),
        draft_tokens=torch.tensor(drafted),
        unembedding=unembedding_rows(runner, drafted),
        logit_cap=runner.model.logit_cap,
    )


def _save(head: Path, config: dict[str, Any], network: Network, tables: Tables) -> None:
    floats = network.state_dict() | {"lm_head.weight": tables.unembedding}
    tensors = {name: x.bfloat16().cpu() for name, x in floats.items()}
    tensors["d2t"] = tables.draft_tokens - torch.arange(len(tables.draft_tokens))
    tensors["t2d"] = torch.isin(torch.arange(config["vocab_size"]), tables.draft_tokens)
    with replacing(head / "model.safetensors") as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    with replacing(head / "config.json") as partial:
        partial.write_text(json.dumps(config, indent=2) + "\n")
