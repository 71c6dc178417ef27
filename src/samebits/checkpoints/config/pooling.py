"""A checkpoint's pooling settings: its labels, and sentence-transformers' module files."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from ...util import checks
from ..checkpoint import Checkpoint
from ..files import SmallFiles
from .settings import Settings
from .transformer_module import InputForm, read_transformer_module

Rows: TypeAlias = Literal["first", "last", "mean", "all"]
Activation: TypeAlias = Literal["normalize", "sigmoid", "softmax"] | None

MODES: dict[str, Rows] = {"cls": "first", "lasttoken": "last", "mean": "mean"}
# Older flags, each prefixed with "pooling_mode_".
OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
POOLING_KEYS = "pooling_mode.*|include_prompt|(word_)?embedding_dimension"
ACTIVATIONS: dict[str, Activation] = {"Identity": None, "Sigmoid": "sigmoid", "Softmax": "softmax"}
PROBLEMS: dict[str, Activation] = {
    "regression": None,
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}


@dataclass(frozen=True, kw_only=True)
class Modules:
    """The settings in sentence-transformers' module files.

    The defaults apply if there are no such files.
    """

    rows: Rows | None = None
    normalize: bool = True
    dimensions: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""  # goes before each text
    score_activation: Activation = "sigmoid"
    obstacle: str | None = None  # an error message, if the files ask for something unimplemented
    form: InputForm | None = None  # None for plain texts with their special tokens

    def identity(self) -> dict[str, Any]:
        """The fields that the fingerprint covers. `form` is included only if it is set."""
        fields = asdict(self) | {"obstacle": bool(self.obstacle)}
        return {name: x for name, x in fields.items() if name != "form" or x}


def label_names(config: Settings) -> tuple[str, ...]:
    if tokens := config.get("classifier_from_token"):
        listed = checks.items("classifier_from_token", tokens)
        return tuple(checks.text("each of classifier_from_token", token) for token in listed)
    names = config.section("id2label").values
    count = config.size("num_labels", len(names) or 2)
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def contrasted_labels(config: Settings) -> tuple[int, int] | None:
    """The labels "yes" and "no" of a reranker whose one logit is their difference."""
    if config.get("classifier_from_token"):
        method = config.get("method", "from_2_way_softmax")
        checks.one_of("method", method, ("from_2_way_softmax", "no_post_processing"))
        is_pair = method == "from_2_way_softmax" and len(label_names(config)) == 2
        return (1, 0) if is_pair else None
    labels = label_names(config)
    return (labels.index("yes"), labels.index("no")) if config.flag("reranks") else None


def label_activation(config: Settings, modules: Modules) -> Activation:
    """The activation that turns a classifier's logits into probabilities."""
    if (problem := str(config.get("problem_type"))) in PROBLEMS:
        return PROBLEMS[problem]
    return modules.score_activation if len(label_names(config)) == 1 else "softmax"


def read_modules(checkpoint: Checkpoint) -> Modules:
    """Read the module files.

    An error is stored as `obstacle` and raised only on pooling, since a language model can still
    generate.
    """
    try:
        return _read(checkpoint)
    except ValueError as error:
        return Modules(obstacle=str(error))


def _read(checkpoint: Checkpoint) -> Modules:
    name = "config_sentence_transformers.json"
    adapter = checkpoint.adapter
    has_own = adapter and (adapter.has("modules.json") or adapter.has(name))
    files: SmallFiles = adapter if adapter and has_own else checkpoint.files
    settings = Settings(files.json(name), file=name)
    modules = Modules(score_activation=_score_activation(settings, Settings(checkpoint.config)))
    if not files.has("modules.json"):
        return modules
    body = read_transformer_module(files)
    tokenizer = files.json("tokenizer_config.json") or checkpoint.files.json(
        "tokenizer_config.json"
    )
    longest = tokenizer.get("model_max_length")
    prompt = settings.section("prompts").get(str(settings.get("default_prompt_name")), "")
    modules = replace(
        modules,
        normalize=False,
        dimensions=settings.optional_size("truncate_dim"),
        max_length=body.max_length or (longest if type(longest) is int else None),
        lower_case=body.lower_case,
        prompt=checks.text(f"the default prompt in {name}", prompt),
        form=None if body.form == InputForm() else body.form,
    )
    for entry in files.json_list("modules.json"):
        module = Settings(entry if isinstance(entry, dict) else {}, file="modules.json")
        match str(module.get("type")).rpartition(".")[2]:
            case "Transformer":
                module.require(path="")
            case "Pooling":
                pooling = _settings_of(files, module, required=True)
                pooling.forbid(*(x for x in pooling.values if not re.fullmatch(POOLING_KEYS, x)))
                if prompt and not body.form.messages:
                    pooling.require(include_prompt=True)
                modules = replace(modules, rows=_rows(pooling))
            case "Normalize":
                names = dict.fromkeys(
                    ("module_input_name", "module_output_name"), "sentence_embedding"
                )
                _settings_of(files, module, required=False).require(**names)
                modules = replace(modules, normalize=True)
            case _:
                module.refuse("type")
    return modules


def _settings_of(files: SmallFiles, module: Settings, required: bool) -> Settings:
    path = f"{module.get('path')}/config.json"
    return Settings(files.json(path, required), file=path)


def _rows(pooling: Settings) -> Rows:
    flags = (x for x in pooling.values if x.startswith("pooling_mode_") and pooling.flag(x))
    older = [OLDER_MODES.get(x, x) for x in (flag.removeprefix("pooling_mode_") for flag in flags)]
    modes: Any = pooling.get("pooling_mode", older or "mean")
    mode = str(modes[0] if isinstance(modes, list) and len(modes) == 1 else modes)
    if mode not in MODES:
        named = pooling.with_values(pooling_mode=modes)
        named.refuse("pooling_mode", f"; these are: {', '.join(MODES)}")
    return MODES[mode]


def _score_activation(library_settings: Settings, config: Settings) -> Activation:
    """A reranker's activation. Releases of sentence-transformers have stored it in three places."""
    places = [
        (library_settings, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    for settings, key in places:
        if settings.get(key):
            if (name := str(settings.get(key)).rpartition(".")[2]) not in ACTIVATIONS:
                settings.refuse(key, f"; these are: {', '.join(ACTIVATIONS)}")
            return ACTIVATIONS[name]
    return "sigmoid"
