"""A checkpoint's pooling settings: its labels, and sentence-transformers' module files."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from ...util import checks
from ..checkpoint import Checkpoint
from ..files import Files, SmallFiles
from .dense_module import DenseModule, read_dense_module
from .settings import Settings
from .transformer_module import InputForm, read_transformer_module

# `root_mean` divides the sum by the root of the length. `weighted_mean` weighs by position.
Mode: TypeAlias = Literal["first", "last", "mean", "max", "root_mean", "weighted_mean"]
Rows: TypeAlias = Mode | tuple[Mode, ...] | Literal["all"]  # several modes' results are joined
Activation: TypeAlias = Literal["normalize", "sigmoid", "softmax"] | None

MODES: dict[str, Mode] = {  # in the order in which older flags join their results
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "root_mean",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
# Older flags, each prefixed with "pooling_mode_".
OLDER_MODES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
OLDER_MODES |= {"weightedmean_tokens": "weightedmean"}
SETTINGS_FILE = "config_sentence_transformers.json"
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
    skips_prompt: bool = False  # whether the prompt's rows are left out of the pooling
    dense: tuple[DenseModule, ...] = ()

    def identity(self) -> dict[str, Any]:
        """The fields that the fingerprint covers. The last three count only if they are set."""
        fields = asdict(self) | {"obstacle": bool(self.obstacle)}
        optional = ("form", "skips_prompt", "dense")
        return {name: x for name, x in fields.items() if name not in optional or x}


def modes_of(rows: Rows) -> tuple[Mode, ...]:
    return () if rows == "all" else rows if isinstance(rows, tuple) else (rows,)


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


def adapter_with_modules(checkpoint: Checkpoint) -> Files | None:
    """The files of the adapter that the user named, if they have their own module files."""
    adapter = checkpoint.adapter
    return adapter if adapter and any(map(adapter.has, ("modules.json", SETTINGS_FILE))) else None


def _read(checkpoint: Checkpoint) -> Modules:
    name, files = SETTINGS_FILE, adapter_with_modules(checkpoint) or checkpoint.files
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
                skips = not (pooling.flag("include_prompt", True) or body.form.messages)
                modules = replace(modules, rows=_rows(pooling), skips_prompt=bool(skips and prompt))
            case "Dense":
                if modules.normalize or not modules.rows:
                    module.refuse("type", " before Pooling or after Normalize")
                own = _settings_of(files, module, required=True)
                dense = read_dense_module(own, module.get("path"))
                modules = replace(modules, dense=(*modules.dense, dense))
            case "Dropout":
                pass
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
    older.sort(key=lambda mode: [*MODES, mode].index(mode))
    given = pooling.get("pooling_mode", older or "mean")
    names = list(map(str, given if isinstance(given, list) else [given]))
    if not names or not MODES.keys() >= set(names):
        named = pooling.with_values(pooling_mode=given)
        named.refuse("pooling_mode", f"; these are: {', '.join(MODES)}")
    return tuple(MODES[name] for name in names) if names[1:] else MODES[names[0]]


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
