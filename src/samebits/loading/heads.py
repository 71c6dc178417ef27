"""Finds and loads a trained draft head. It has a ledger of its own, and so no part in the
fingerprint.
"""

import json
import logging
from abc import ABC, abstractmethod
from functools import partial

import xxhash

from ..backends.base import Backend
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.tensors.base import Tensors
from ..config import EngineConfig
from ..layers import mtp
from ..layers.decoder import StandardDecoder
from ..layers.draft_head import DraftHead
from ..layers.model import Decoder, Model
from ..models.eagle3 import Eagle3
from ..util.units import gib
from ..weights.dry import DryWeights
from ..weights.ledger import Ledger
from ..weights.loader import LEAST_ROOM, Loader
from ..weights.reader import Weights

log = logging.getLogger(__name__)

MTP_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


class HeadLoader(ABC):
    dry_head: DraftHead
    bytes: int

    @abstractmethod
    def load(self, target: Ledger) -> tuple[DraftHead, str] | None:
        """The head and a hash of it, or None if an optional head cannot be used."""


class Eagle3Loader(HeadLoader):
    def __init__(self, checkpoint: Checkpoint, target: Loader[Model], config: EngineConfig) -> None:
        family = partial(Eagle3, target=require_tappable(target.dry_model))
        quantization = None if checkpoint.is_quantized else config.quantization
        self._loader = Loader(checkpoint, family, target.backend, quantization, config.dtype)
        self.dry_head, self.bytes = self._loader.dry_model, self._loader.bytes
        self._load_format = config.load_format

    def load(self, target: Ledger) -> tuple[DraftHead, str]:
        head, ledger = self._loader.load(self._load_format)
        return head, _identity(ledger, self._loader.checkpoint.config)


class MtpLoader(HeadLoader):
    """Loads a checkpoint's own head. Only the weights files show whether there is one."""

    def __init__(self, target: Loader[Model], config: EngineConfig, is_optional: bool) -> None:
        model, self._name = target.dry_model, target.checkpoint.name
        if not may_have_mtp(model):
            raise ValueError(
                'the method "mtp" needs a Qwen3.5, Qwen 4, DeepSeek or GLM model, which ships a '
                f"draft head; `samebits train-drafter` makes a head for {self._name}"
            )
        assert isinstance(model, StandardDecoder)
        self._model, self._target, self._config = model, target, config
        self._is_optional = is_optional
        self._backend: Backend = target.backend
        self.dry_head, dry = self._inspect(target.tensors("dummy"))
        is_expected = any(map(model.config.get, MTP_KEYS)) or not is_optional
        self.bytes = dry.bytes if is_expected else 0

    def load(self, target: Ledger) -> tuple[DraftHead, str] | None:
        weights = Weights(target.tensors, self._backend, self._target.bits)
        if not mtp.is_stored(weights, self._model.count_layers(self._model.config)):
            if self._is_optional:
                return None
            if target.tensors.names():  # dummy weights lack nothing
                raise ValueError(f'{self._name} holds no draft head for the method "mtp"')
        try:
            self._check_memory(self._inspect(target.tensors)[1].bytes, target)
        except ValueError as error:
            if not self._is_optional:
                raise ValueError(f"the draft head of {self._name} is of no use: {error}") from None
            log.warning("The draft head of %s is left out: %s", self._name, error)
            return None
        log.info("Drafts come from the checkpoint's own head")
        return self._model.read_mtp(self._model.config, weights), _identity(weights.ledger)

    def _inspect(self, tensors: Tensors) -> tuple[DraftHead, DryWeights]:
        dry = DryWeights(tensors, self._backend, self._target.bits)
        return self._model.read_mtp(self._model.config, dry), dry

    def _check_memory(self, size: int, target: Ledger) -> None:
        room = self._backend.free_memory() - LEAST_ROOM
        if budget := self._config.weights_memory_bytes:
            room = min(room, budget - self._target.bytes)
        if size > room or (target.is_paged and self._is_optional):
            raise ValueError(f"the model's own weights leave no room for its {gib(size)}")


def may_have_mtp(model: Model) -> bool:
    return isinstance(model, StandardDecoder) and model.may_have_mtp


def require_tappable(model: Model) -> Decoder:
    if not isinstance(model, Decoder) or model.looped:
        raise ValueError(
            "an EAGLE-3 head reads the layers of a plain decoder, and this model loops or shares "
            'caches between layers; the methods "self" and "draft_model" suit such models'
        )
    return model


def _identity(ledger: Ledger, config: object = None) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([ledger.hashes, config], sort_keys=True).encode())
