"""Decides how a model pools, from its head, its files and the options."""

from dataclasses import replace

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config.multimodal import text_config
from ..checkpoints.config.pooling import (
    Rows,
    contrasted_labels,
    label_activation,
    label_names,
    read_modules,
)
from ..checkpoints.config.settings import Settings
from ..config import EngineConfig, PoolerConfig
from ..intake.checked import PoolingInfo
from ..layers.model import Model
from ..util import checks

ROWS: dict[str | None, Rows] = {"CLS": "first", "LAST": "last", "MEAN": "mean", "ALL": "all"}


def resolve_pooling(checkpoint: Checkpoint, model: Model, config: EngineConfig) -> PoolingInfo:
    modules, options = read_modules(checkpoint), config.pooler_config or PoolerConfig()
    if modules.obstacle and not model.unembedding:
        raise ValueError(modules.obstacle)
    modules = replace(modules, dimensions=options.dimensions or modules.dimensions)
    chosen = ROWS.get(options.pooling_type)
    if not model.classifier:
        normalize = options.use_activation
        return PoolingInfo(
            modules=modules,
            rows=chosen or modules.rows or ("last" if model.causal else "mean"),
            width=model.embedding.spec.inputs,
            labels=(),
            activation="normalize",
            use_activation=modules.normalize if normalize is None else normalize,
            padding=None,
        )

    trained: Rows = "last" if model.causal else "first"
    if model.classifier.per_token:
        trained = "all"
    if chosen not in (None, trained, "all"):
        expected = f"ALL, or what this classifier was trained with: the {trained} of the rows"
        checks.refuse("pooling_type", expected, options.pooling_type)
    whole = Settings(checkpoint.config)
    labels, padding = label_names(whole), text_config(checkpoint.config).get("pad_token_id")
    contrast = contrasted_labels(whole)
    return PoolingInfo(
        modules=modules,
        rows=chosen or trained,
        width=len(labels),
        labels=(labels[contrast[0]],) if contrast else labels,
        contrast=contrast,
        activation="sigmoid" if contrast else label_activation(whole, modules),
        use_activation=options.use_activation is not False,
        padding=padding if type(padding) is int else None,
    )
