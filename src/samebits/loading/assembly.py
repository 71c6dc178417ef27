"""Puts a model together: a family's body, the head that its job needs, and any image encoder."""

from dataclasses import dataclass

from ..checkpoints.config.architecture import CLASSIFYING_HEADS, read_architecture
from ..checkpoints.config.dense_module import DenseModule
from ..checkpoints.config.pooling import label_names
from ..checkpoints.config.settings import Settings
from ..config import EngineConfig
from ..layers.classifier import read_token_classifier
from ..layers.dense import Projection
from ..layers.model import Model
from ..models import TOWERS, Family
from ..weights.reader import Weights


@dataclass(frozen=True)
class Assembly:
    """Builds a whole model. It can be called as a `Family` is."""

    whole: Settings  # all of config.json; a family gets only the text model's part
    family: Family
    options: EngineConfig
    with_vision: bool
    label_tokens: list[int]  # tokens whose rows of the language model's head form a classifier
    dense: tuple[DenseModule, ...]  # they follow an embedding's pooling

    def __call__(self, config: Settings, weights: Weights) -> Model:
        options, named = self.options, read_architecture(self.whole)
        is_classifier = named.head in CLASSIFYING_HEADS and options.convert != "embed"
        classifies = is_classifier or options.convert == "classify" or bool(self.label_tokens)
        only_pools = options.runner == "pooling" or options.convert == "embed"
        if classifies or only_pools:
            weights.ignore("lm_head", "score", "classifier")
            weights.lm_head = "none"
        elif named.is_bare_body_of(self.whole.get("model_type")):
            weights.lm_head = "if stored"

        weights.with_images = self.with_vision
        model = self.family(config, weights)
        if self.label_tokens:
            tied, tokens = config.flag("tie_word_embeddings"), self.label_tokens
            model.classifier = read_token_classifier(weights, model.embedding, tied, tokens)
        elif classifies:
            labels, per_token = len(label_names(self.whole)), named.head == "ForTokenClassification"
            model.classifier = model.read_classifier(weights, labels, per_token)
            if model.classifier.rows == "mean":
                model.pooled_head = model.classifier
                model.pooled_width = model.embedding.spec.inputs
        elif self.dense:
            model.pooled_head = Projection.read(weights, self.dense)
            model.pooled_width = self.dense[0].shape[1]
        if self.with_vision:
            tower = TOWERS[self.whole.get("model_type")]
            model.tower = tower(self.whole, weights.unquantised(), model.embedding.spec.inputs)
        return model
