"""The settings of sentence-transformers' first module, which decide how a text becomes tokens.

Each key is followed, known to be harmless, or refused by name.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..files import SmallFiles
from .settings import Settings

# The first non-empty file counts. Older releases named the file after the model.
FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
KNOWN = """
    max_seq_length do_lower_case transformer_task modality_config module_output_name
    processing_kwargs unpad_inputs backend cache_dir model_args model_kwargs config_args
    config_kwargs tokenizer_args processor_kwargs
"""
# For each task: what the module takes from the model, and what it calls that.
OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}
HARMLESS_ARGUMENTS = """
    trust_remote_code dtype torch_dtype attn_implementation use_cache use_fast padding_side
    model_max_length
"""
# Keys of `processing_kwargs` that only say how a batch is padded, or that a long text is cut.
HARMLESS_PROCESSING = {
    "padding": (True, False, "longest", "max_length", "do_not_pad"),
    "truncation": (True, False, "longest_first", "do_not_truncate"),
    "return_tensors": ("pt",),
    "restore_suffix": (True,),
}


@dataclass(frozen=True, kw_only=True)
class InputForm:
    special_tokens: bool = True  # whether a plain text gets the tokenizer's special tokens
    # If set, texts go through the chat template: as strings ("flat"), or as lists of parts.
    messages: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)


class TransformerModule(NamedTuple):
    max_length: int | None
    lower_case: bool
    form: InputForm


def read_transformer_module(files: SmallFiles) -> TransformerModule:
    name = next((name for name in FILES if files.json(name)), FILES[0])
    settings = Settings(files.json(name), file=name)
    settings.forbid(*sorted(settings.values.keys() - KNOWN.split()))
    for key in ("model", "config", "tokenizer", "processor"):
        for section in (settings.section(f"{key}_args"), settings.section(f"{key}_kwargs")):
            _refuse_all_but(section, HARMLESS_ARGUMENTS.split())
    processing = settings.section("processing_kwargs")
    processing.forbid(*sorted(processing.values.keys() - {"common", "text", "chat_template"}))
    common, text, template = (
        _without_harmless(processing.section(key)) for key in ("common", "text", "chat_template")
    )
    for section in (common, text):
        _refuse_all_but(section, ["add_special_tokens", "max_length"])
    messages = _message_format(settings)
    if messages:
        settings.forbid("do_lower_case")
    lengths = [section.optional_size("max_length") for section in (template, text, common)]
    lengths += [
        settings.section(key).optional_size("model_max_length")
        for key in ("tokenizer_args", "processor_kwargs")
    ]
    form = InputForm(
        special_tokens=text.flag("add_special_tokens", common.flag("add_special_tokens", True)),
        messages=messages,
        template_variables=template.without("max_length").values if messages else {},
    )
    longest = next(filter(None, lengths), settings.optional_size("max_seq_length"))
    return TransformerModule(longest, settings.flag("do_lower_case"), form)


def _message_format(settings: Settings) -> str | None:
    if (task := str(settings.get("transformer_task", "feature-extraction"))) not in OUTPUTS:
        settings.refuse("transformer_task", f"; these are: {', '.join(OUTPUTS)}")
    taken, named = OUTPUTS[task]
    settings.require(module_output_name=named)
    modalities = settings.section("modality_config")
    has_messages = "message" in modalities.values
    modality = modalities.section("message" if has_messages else "text")
    modality.require(method="forward", method_output_name=taken)
    if (form := modality.get("format", "auto")) not in ("auto", "flat", "structured"):
        modality.refuse("format")
    return form if has_messages else None


def _without_harmless(section: Settings) -> Settings:
    for key, values in HARMLESS_PROCESSING.items():
        if section.get(key, values[0]) not in values:
            section.refuse(key)
    return section.without(*HARMLESS_PROCESSING)


def _refuse_all_but(section: Settings, known: list[str]) -> None:
    for key in sorted(section.values.keys() - known):
        if section.get(key) is not None:
            section.refuse(key)
