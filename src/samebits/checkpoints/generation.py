"""generation_config.json, and the sampling defaults that it sets."""

import logging
from pathlib import Path
from typing import Any

from ..params import SamplingParams
from ..util import checks
from ..util.files import read_json
from .files import Files

log = logging.getLogger(__name__)

FILE = "generation_config.json"
SAME_NAMES = "temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty"
FIELDS = {name: name for name in SAME_NAMES.split()} | {"max_new_tokens": "max_tokens"}
# What transformers obeys, and neither vLLM nor we do, each with the value that turns it off.
IGNORED = dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1) | dict.fromkeys(
    """
    min_length min_new_tokens no_repeat_ngram_size bad_words_ids suppress_tokens sequence_bias
    begin_suppress_tokens forced_bos_token_id forced_eos_token_id stop_strings penalty_alpha
    epsilon_cutoff eta_cutoff top_h exponential_decay_length_penalty
    """.split(),  # noqa: SIM905
    0,
)


def read_generation_config(files: Files, config: dict[str, Any], source: str) -> dict[str, Any]:
    """`source` chooses the sampling defaults. The checkpoint's end tokens outlive its choice."""
    if files.has(FILE):
        own = files.json(FILE)
    else:  # before that file existed, transformers kept its keys in config.json
        own = {key: config[key] for key in (*FIELDS, "do_sample") if key in config}
    if source == "auto":
        return own
    ends = {key: x for key, x in own.items() if key == "eos_token_id"}
    if source == "vllm":
        return ends
    if not (path := Path(source, FILE).expanduser()).is_file():
        checks.refuse("generation_config", f'"auto", "vllm" or a folder with a {FILE}', source)
    return ends | read_json(path)


def sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    """The SamplingParams fields that it sets."""
    given = {key: x for key, x in generation_config.items() if x is not None}
    defaults = {ours: given[key] for key, ours in FIELDS.items() if key in given}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"in {FILE}, {error}") from None
    if ignored := [key for key, off in IGNORED.items() if (given.get(key) or off) != off]:
        log.warning("%s sets %s, which is ignored here as in vLLM", FILE, ", ".join(ignored))
    return defaults
