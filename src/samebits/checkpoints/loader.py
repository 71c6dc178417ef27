"""Builds a family's model twice: as a dry run, and then with its weights."""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from tqdm import tqdm

from ..backends.base import Backend
from .base import Checkpoint, Tensors
from .bindings import Ledger
from .converted import ConvertedTensors
from .dummy import DummyTensors
from .gguf.checkpoint import GgufCheckpoint
from .multimodal import is_multimodal, is_of_text_model, text_config
from .quantized.tensors import QuantizedTensors, check_quantization
from .settings import Settings
from .stored import StoredTensors
from .weights import DryWeights, QuantizedCopy, Weights

log = logging.getLogger(__name__)

BITS = {None: None, "int8": 8, "int4": 4}
M = TypeVar("M")


class Loader(Generic[M]):
    """Knows a model's shape from config.json alone, so options are checked before any download."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        family: Callable[[Settings, Weights], M],
        backend: Backend,
        quantization: str | None,
        dtype: str,
        text_only: bool = True,
    ) -> None:
        self.checkpoint, self._family, self._backend = checkpoint, family, backend
        self.bits, self._dtype, self._text_only = BITS[quantization], dtype, text_only
        self._config = Settings(text_config(checkpoint.config))
        check_quantization(self._config)
        if checkpoint.is_quantized and quantization:
            raise ValueError(
                f"{checkpoint.name} is quantised already, and quantization={quantization!r} would "
                "round it again; leave that option out"
            )
        is_gguf = isinstance(checkpoint, GgufCheckpoint)
        self.is_fixed = is_gguf or checkpoint.is_quantized  # its tensors are not a trainer's
        weights = DryWeights(self._tensors("auto" if is_gguf else "dummy"), backend, self.bits)
        self.dry_model = self.build(weights)
        self.bytes = weights.bytes

    def load(self, load_format: str) -> tuple[M, Ledger]:
        tensors = self._tensors(load_format)
        size = self.bytes = self._check(tensors)
        with tqdm(
            desc="Loading", total=size, unit="B", unit_scale=True, leave=False, disable=None
        ) as bar:
            weights = Weights(tensors, self._backend, self.bits, bar.update)
            return self.build(weights), weights.ledger

    def quantized_copy(self, ledger: Ledger) -> tuple[M, float]:
        """Of the loaded model, in 4 bits. Also gives its size as a share of that model's."""
        dry = DryWeights(ledger.tensors, self._backend, BITS["int4"])
        self.build(dry)
        self._check_memory(dry.bytes, f"the quantised weights of {self.checkpoint.name}")
        return self.build(QuantizedCopy(ledger, self._backend, 4)), dry.bytes / self.bytes

    def build(self, weights: Weights) -> M:
        return self._family(self._config, weights)

    def _tensors(self, load_format: str) -> Tensors:
        tensors: Tensors
        if load_format == "dummy":
            tensors = DummyTensors(self.checkpoint.config)
        elif isinstance(self.checkpoint, GgufCheckpoint):
            tensors = self.checkpoint.tensors()
        else:
            named = self.checkpoint.config.get("transformers_weights")
            tensors = stored = StoredTensors(self.checkpoint, named)
            if self.checkpoint.is_quantized:
                tensors = QuantizedTensors(stored, self._config.section("quantization_config"))
        return tensors if self._dtype == "auto" else ConvertedTensors(tensors, self._dtype)

    def _check(self, tensors: Tensors) -> int:
        """Returns the bytes that the weights will take."""
        weights = DryWeights(tensors, self._backend, self.bits)
        self.build(weights)
        self._report_widening(weights)
        self._check_memory(weights.bytes, f"the weights of {self.checkpoint.name}")
        unused = weights.unused()
        if self._text_only and is_multimodal(self.checkpoint.config):
            log.warning("%s is multimodal, and is loaded for text only", self.checkpoint.name)
            unused = list(filter(is_of_text_model, unused))
        if unused:
            shown = ", ".join(unused[:4])
            log.warning("config.json has no place for %d stored tensors: %s", len(unused), shown)
        return weights.bytes

    def _report_widening(self, weights: DryWeights) -> None:
        if widened := [(spec, stored) for spec, stored in weights.quantized() if not spec.stored]:
            log.warning(
                "No kernel keeps %s as it is stored here, so %d matrices are widened: they take "
                "%.0f MB in place of %.0f MB%s",
                ", ".join(sorted({str(stored.quantized_as) for _, stored in widened})),
                len(widened),
                sum(self._backend.matrix_bytes(spec) for spec, _ in widened) / 1e6,
                sum(len(stored) * stored.row_bytes for _, stored in widened) / 1e6,
                '. dtype="bfloat16" would round them to under half of that'
                * (self._dtype == "auto"),
            )

    def _check_memory(self, size: int, what: str) -> None:
        if size > (free := self._backend.free_memory()):
            raise ValueError(
                f"{what} need {size / 2**30:.2f} GiB, but only {free / 2**30:.2f} GiB of memory "
                "is free"
            )
