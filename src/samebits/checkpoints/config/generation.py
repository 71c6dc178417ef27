"""generation_config.json, and the sampling defaults that it sets."""

from pathlib import Path
from typing import Any

from ...params import SamplingParams, with_defaults
from ...util import checks
from ...util.files import read_json
from ..files import SmallFiles

FILE = "generation_config.json"
SAME_NAMES = """
    temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty
    thinking_token_budget
"""
FIELDS = {name: name for name in SAME_NAMES.split()} | {"max_new_tokens": "max_tokens"}
STOPPING = {"min_new_tokens": "min_tokens", "stop_strings": "stop"}
BANS = ("suppress_tokens", "bad_words_ids")
# Keys that set no sampling default.
OTHER_KEYS = "do_sample eos_token_id bos_token_id pad_token_id use_cache transformers_version"
# Other keys that transformers obeys, each with the highest value that turns it off.
UNIMPLEMENTED = dict.fromkeys(
    ("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty", "min_length"), 1
) | dict.fromkeys(
    """
    no_repeat_ngram_size encoder_no_repeat_ngram_size sequence_bias begin_suppress_tokens
    forced_bos_token_id forced_eos_token_id penalty_alpha epsilon_cutoff eta_cutoff top_h
    exponential_decay_length_penalty watermarking_config token_healing dola_layers force_words_ids
    """.split(),  # noqa: SIM905
    0,
)


def read_generation_config(
    files: SmallFiles, config: dict[str, Any], source: str
) -> dict[str, Any]:
    """The generation settings in force.

    `source` chooses where the sampling defaults come from, and the checkpoint's end tokens are kept
    whichever it is.
    """
    if files.has(FILE):
        stored = files.json(FILE)
    else:  # before that file existed, transformers kept its keys in config.json
        stored = {key: config[key] for key in (*FIELDS, "do_sample") if key in config}
        stored |= {key: config[key] for key in (*STOPPING, *BANS) if config.get(key)}
        stored |= {key: config[key] for key in _unimplemented(config)}
    if source == "auto":
        return stored
    ends = {key: x for key, x in stored.items() if key == "eos_token_id"}
    if source == "vllm":
        return ends
    if not (path := Path(source, FILE).expanduser()).is_file():
        checks.refuse("generation_config", f'"auto", "vllm" or a folder with a {FILE}', source)
    return ends | read_json(path)


def override_generation(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The generation settings under `override_generation_config`."""
    known = [*FIELDS, *STOPPING, *BANS, *OTHER_KEYS.split()]
    if unknown := overrides.keys() - {*known, *UNIMPLEMENTED}:
        checks.one_of("each key of override_generation_config", min(unknown), known)
    sampling_defaults(overrides, "override_generation_config")
    if overrides.get("temperature"):  # a stored do_sample=false would overrule it
        stored = {key: x for key, x in stored.items() if key != "do_sample"}
    return stored | overrides


def sampling_defaults(generation_config: dict[str, Any], source: str = FILE) -> dict[str, Any]:
    """The SamplingParams fields that a generation config sets. Errors name its `source`."""
    given = {key: x for key, x in generation_config.items() if x is not None}
    defaults = {ours: given[key] for key, ours in FIELDS.items() if key in given}
    defaults |= {ours: given[key] for key, ours in STOPPING.items() if given.get(key)}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**with_defaults(defaults, {"max_tokens": None}))
        SamplingParams(**with_defaults(defaults, {}))
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {source}, {error}") from None
    if keys := _unimplemented(given):
        raise ValueError(
            f"{source} sets {', '.join(keys)}, which would change answers and is not implemented; "
            'generation_config="vllm" ignores the checkpoint\'s sampling settings'
        )
    return defaults


def banned_tokens(generation_config: dict[str, Any], vocab: int) -> tuple[tuple[int, ...], ...]:
    """The token sequences that no output may hold, whatever a request asks for."""
    suppressed, words = (
        checks.items(f"{key} in {FILE}", generation_config.get(key) or []) for key in BANS
    )
    name = f"{' and '.join(BANS)} in {FILE}"
    banned = [checks.token_ids(name, x) for x in (*([token] for token in suppressed), *words)]
    return tuple(tuple(x) for x in banned if x and max(x) < vocab)


def _unimplemented(config: dict[str, Any]) -> list[str]:
    return [key for key, off in UNIMPLEMENTED.items() if (config.get(key) or off) != off]
