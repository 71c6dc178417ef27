"""Builds a family's model twice: as a dry run, and then with its weights."""

import logging
import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tqdm import tqdm

from ..backends.base import Backend
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config.multimodal import is_multimodal, is_of_text_model, text_config
from ..checkpoints.config.settings import Settings
from ..checkpoints.quantized.tensors import check_quantization, quantization_of
from ..checkpoints.tensors.base import Tensors
from ..checkpoints.tensors.converted import ConvertedTensors
from ..checkpoints.tensors.dummy import DummyTensors
from ..util.units import gib
from .dry import DryWeights
from .ledger import Ledger
from .reader import Weights
from .replay import QuantizedCopy

log = logging.getLogger(__name__)

BITS = {None: None, "int8": 8, "int4": 4}
INT4_BYTES = 0.6  # for each parameter, with its share of the scales and of the 8-bit head
LEAST_ROOM = 384 << 20  # what an engine needs beside its weights
M = TypeVar("M")
# Stored tensors that are no part of the model's own pass: heads for drafts, values and other tasks,
# the scales of a cache that is kept wider here, and an embedding's Dense modules.
HARMLESS = re.compile(
    r"(^|\.)(mtp\w*|nextn|medusa_head|v_head|score|classifier|qa_outputs)\.|\.(kv|[kvq])_scale$"
    r"|^modules\."
)


class Loader(Generic[M]):
    """Loads one model.

    It knows the model's shape from config.json alone, so options are checked before any download.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        family: Callable[[Settings, Weights], M],
        backend: Backend,
        quantization: str | None,
        dtype: str,
        text_only: bool = True,
    ) -> None:
        self.checkpoint, self._family, self.backend = checkpoint, family, backend
        self.bits, self._dtype, self._text_only = BITS[quantization], dtype, text_only
        self._config = Settings(text_config(checkpoint.config))
        if settings := quantization_of(self._config, checkpoint.files):
            check_quantization(settings)
        if checkpoint.is_quantized and quantization:
            raise ValueError(
                f"{checkpoint.name} is quantised already, and quantization={quantization!r} would "
                "round it again; leave that option out"
            )
        weights = DryWeights(self._converted(checkpoint.dry_tensors()), backend, self.bits)
        self.dry_model = self.build(weights)
        self.bytes = weights.bytes

    def load(self, load_format: str) -> tuple[M, Ledger]:
        self.check_memory(dry := self.inspect(load_format))
        return self.read(dry)

    def inspect(self, load_format: str) -> DryWeights:
        """Download the tensors, and check them in a dry run."""
        checkpoint = self.checkpoint
        self.build(dry := DryWeights(self.tensors(load_format), self.backend, self.bits))
        self.bytes = dry.bytes
        self._report_widening(dry)
        if self._text_only and is_multimodal(checkpoint.config):
            log.warning("%s is multimodal, and is loaded for text only", checkpoint.name)
        if unused := [name for name in dry.unused() if not self._is_harmless(name)]:
            raise ValueError(
                f"{checkpoint.name} has {len(unused)} tensors that its config has no place "
                f"for, so it is probably another architecture: {', '.join(unused[:4])}"
            )
        return dry

    def check_memory(self, dry: DryWeights) -> None:
        if dry.bytes > (free := self.backend.free_memory()):
            lack = _lack(f"the weights of {self.checkpoint.name}", dry, free)
            raise ValueError(f"{lack}; {self.what_would_fit(free - LEAST_ROOM)}")

    def read(self, dry: DryWeights) -> tuple[M, Ledger]:
        """Copy the tensors of a dry run into the back end's memory."""
        with progress_bar("Loading", dry.bytes) as bar:
            weights = Weights(dry.ledger.tensors, self.backend, self.bits, bar.update)
            return self.build(weights), weights.ledger

    def quantized_copy(self, ledger: Ledger) -> tuple[M, float]:
        """A 4-bit copy of the loaded model, and its size as a share of that model's."""
        dry = DryWeights(ledger.tensors, self.backend, BITS["int4"])
        self.build(dry)
        if dry.bytes > (free := self.backend.free_memory()):
            raise ValueError(_lack(f"the quantised weights of {self.checkpoint.name}", dry, free))
        return self.build(QuantizedCopy(ledger, self.backend, 4)), dry.bytes / self.bytes

    def bytes_under(self, quantization: str) -> int:
        """The size that the weights would have under this `quantization`."""
        tensors = self._converted(self.checkpoint.dry_tensors())
        self.build(weights := DryWeights(tensors, self.backend, BITS[quantization]))
        return weights.bytes

    def what_would_fit(self, room: int) -> str:
        """Advice for a model whose weights take more than `room` bytes."""
        if not self.checkpoint.is_quantized:
            for quantization in ("int8", "int4"):
                if (size := self.bytes_under(quantization)) <= room:
                    return f"with --quantization {quantization} the weights take {gib(size)}"
        parameters = max(room, 0) / INT4_BYTES / 1e9
        return f"in 4 bits, a model of up to about {parameters:.2g} billion parameters would fit"

    def tensors(self, load_format: str) -> Tensors:
        checkpoint = self.checkpoint
        stored = DummyTensors(checkpoint.config) if load_format == "dummy" else checkpoint.tensors()
        return self._converted(stored)

    def build(self, weights: Weights) -> M:
        return self._family(self._config, weights)

    def _converted(self, tensors: Tensors) -> Tensors:
        return tensors if self._dtype == "auto" else ConvertedTensors(tensors, self._dtype)

    def _is_harmless(self, unused: str) -> bool:
        """Whether answers are right without this stored tensor."""
        if HARMLESS.search(unused):
            return True
        if not is_of_text_model(unused) and is_multimodal(self.checkpoint.config):
            return self._text_only or "audio" in unused
        # The last layers may be a draft head's, or the user may have asked for fewer.
        layer = re.search(r"\.(?:layers?|h)\.(\d+)\.", unused)
        count = self._config.get("num_hidden_layers", self._config.get("n_layer"))
        is_cut = bool({"num_hidden_layers", "n_layer"} & self.checkpoint.overrides.keys())
        has_spare_layers = is_cut or self._config.get("num_nextn_predict_layers")
        return bool(layer and has_spare_layers and int(layer[1]) >= count)

    def _report_widening(self, weights: DryWeights) -> None:
        if widened := [
            (spec, stored) for spec, stored in weights.quantized() if not spec.stored_formats
        ]:
            advice = '. dtype="bfloat16" would round them to under half of that'
            log.warning(
                "No kernel keeps %s as it is stored here, so %d matrices are widened: they take "
                "%.0f MB in place of %.0f MB%s",
                ", ".join(sorted({str(stored.quantized_as) for _, stored in widened})),
                len(widened),
                sum(self.backend.matrix_bytes(spec) for spec, _ in widened) / 1e6,
                sum(len(stored) * stored.row_bytes for _, stored in widened) / 1e6,
                advice if self._dtype == "auto" else "",
            )


def progress_bar(title: str, size: int) -> "tqdm[Any]":
    return tqdm(desc=title, total=size, unit="B", unit_scale=True, leave=False, disable=None)


def _lack(what: str, weights: DryWeights, free: int) -> str:
    return f"{what} need {gib(weights.bytes)}, but only {gib(free)} of memory is free"
