"""The requests that a model is checked with: plain, scored, adapted, and any with an image."""

import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from ...llm import LLM
from ...media.tilers import Tiler
from ...params import LoRARequest, SamplingParams
from ...weights import lora
from ...weights.ledger import Ledger
from .findings import QUESTIONS, SAMPLING, story

log = logging.getLogger(__name__)

ADAPTED, IMAGE = "adapted ", "image "  # prefixes of such requests' names
RANK = 2
IMAGE_SIDE = 32


class Ask(NamedTuple):
    prompt: dict[str, Any]
    params: SamplingParams
    adapter: LoRARequest | None = None


Workload = dict[str, Ask]


def make_workload(llm: LLM, tiler: Tiler | None, scratch: Path) -> Workload:
    """The requests, in order of arrival.

    The middle ones are running when the last ones need their blocks.
    """
    texts = list(_texts(llm).items())
    adapter = write_adapter(llm.engine.parts.weights.ledger, scratch / "adapter")
    adapted = {ADAPTED + name: ask._replace(adapter=adapter) for name, ask in texts[1:4]}
    images = _images(llm, tiler, adapter) if tiler else {}
    return dict(texts[:4]) | images | adapted | dict(texts[4:])


def _texts(llm: LLM) -> Workload:
    encode, longest = llm.engine.intake.tokenizer.encode, llm.engine.info.max_model_len
    # The first three requests then outgrow a pool of `longest` tokens, whatever the tokenizer.
    shared, work = encode(story(40, 0))[: longest * 5 // 8], {}
    for i, question in enumerate(QUESTIONS):
        asked = encode(question)[: longest // 8]
        for j, (length, tokens) in enumerate({"short": asked, "long": shared + asked}.items()):
            kind = list(SAMPLING)[(i + j) % 2]
            params = _params(longest, kind)
            if i >= 2:
                params.prompt_logprobs = 0
            elif llm.engine.info.has_exit_gate:
                params.exit_threshold = 0.7
            work[f"{length} {kind} {i}"] = Ask({"prompt_token_ids": tokens}, params)
    return work


def _images(llm: LLM, tiler: Tiler, adapter: LoRARequest) -> Workload:
    longest = llm.engine.info.max_model_len
    grids = tiler.layout((IMAGE_SIDE, IMAGE_SIDE)).grids
    if sum(rows * columns for rows, columns in grids) > longest * 3 // 4:
        log.warning("Images are not checked, since one does not fit in %d tokens", longest)
        return {}
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
    prompt = {"prompt": f"{tiler.placeholder}This is", "multi_modal_data": {"image": pixels}}
    work = {IMAGE + kind: Ask(prompt, _params(longest, kind)) for kind in SAMPLING}
    return work | {ADAPTED + IMAGE + "seeded": work[IMAGE + "seeded"]._replace(adapter=adapter)}


def _params(longest: int, kind: str) -> SamplingParams:
    return SamplingParams(max_tokens=longest // 8, ignore_eos=True, logprobs=2, **SAMPLING[kind])


def write_adapter(ledger: Ledger, folder: Path) -> LoRARequest:
    """Small random factors for each linear module of each layer."""
    random, tensors = np.random.default_rng(0), {}
    for name, places in lora.linear_modules(ledger).items():
        if len(places) == 1 and re.search(r"\.\d+\..*\.weight$", name):
            [(matrix, rows)], module = places, name.removesuffix(".weight")
            down = random.normal(0, matrix.spec.inputs**-0.5, (RANK, matrix.spec.inputs))
            up = random.normal(0, 0.02, (len(rows), RANK))
            tensors[f"{module}.lora_A.weight"] = down.astype(np.float32)
            tensors[f"{module}.lora_B.weight"] = up.astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / lora.FILES[0])
    (folder / lora.CONFIG).write_text(json.dumps({"peft_type": "LORA", "lora_alpha": RANK}))
    return LoRARequest("verify", 1, folder)
