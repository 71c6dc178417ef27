"""Decides how a model pools, from its head, its files and the options."""

from dataclasses import replace

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config.multimodal import text_config
from ..checkpoints.config.pooling import (
    Modules,
    Rows,
    contrasted_labels,
    label_activation,
    label_names,
    modes_of,
    read_modules,
)
from ..checkpoints.config.settings import Settings
from ..config import EngineConfig, PoolerConfig
from ..intake.checked import PoolingInfo
from ..layers.model import Model
from ..util import checks

ROWS: dict[str | None, Rows] = {"CLS": "first", "LAST": "last", "MEAN": "mean", "ALL": "all"}


def resolve_pooling(
    checkpoint: Checkpoint, model: Model, config: EngineConfig, longest: int
) -> PoolingInfo:
    modules, options = read_modules(checkpoint), config.pooler_config or PoolerConfig()
    if (kept := options.truncate_prompt_tokens) not in (None, -1):
        checks.integer(
            "truncate_prompt_tokens in pooler_config, unless it is -1,", kept, 1, longest
        )
    if modules.obstacle and not model.unembedding:
        raise ValueError(modules.obstacle)
    modules = replace(modules, dimensions=options.dimensions or modules.dimensions)
    chosen = ROWS.get(options.pooling_type)
    if not model.classifier:
        normalize = options.use_activation
        rows = chosen or modules.rows or ("last" if model.causal else "mean")
        return PoolingInfo(
            modules=modules,
            rows=rows,
            row_width=model.embedding.spec.inputs,
            width=_embedding_width(model, rows, modules),
            labels=(),
            activation="normalize",
            use_activation=modules.normalize if normalize is None else normalize,
            truncate_prompt_tokens=kept,
            padding=None,
        )

    trained = model.classifier.rows or ("last" if model.causal else "first")
    if chosen not in (None, trained) and (chosen != "all" or model.pooled_head):
        expected = f"what this classifier was trained with: the {trained} of the rows"
        expected = expected if model.pooled_head else f"ALL, or {expected}"
        checks.refuse("pooling_type", expected, options.pooling_type)
    whole = Settings(checkpoint.config)
    labels, padding = label_names(whole), text_config(checkpoint.config).get("pad_token_id")
    contrast = contrasted_labels(whole)
    return PoolingInfo(
        modules=modules,
        rows=chosen or trained,
        row_width=len(labels),
        width=len(labels),
        labels=(labels[contrast[0]],) if contrast else labels,
        contrast=contrast,
        activation="sigmoid" if contrast else label_activation(whole, modules),
        use_activation=options.use_activation is not False,
        truncate_prompt_tokens=kept,
        padding=padding if type(padding) is int else None,
    )


def _embedding_width(model: Model, rows: Rows, modules: Modules) -> int:
    if rows == "all":
        return model.embedding.spec.inputs
    width = model.embedding.spec.inputs * len(modes_of(rows))
    for dense in modules.dense:
        if dense.shape[1] != width:
            raise ValueError(f"{dense.name} takes {dense.shape[1]} features, but is given {width}")
        width = dense.shape[0]
    return width
