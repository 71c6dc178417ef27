"""Shows each quantised module of a checkpoint as one weight."""

import logging
import math
import re
from collections.abc import Set
from typing import Any

import numpy as np

from ...backends.specs import Array
from ..config.settings import Settings
from ..files import SmallFiles
from ..tensors.base import Shape, TensorEntry
from ..tensors.matrices import StoredMatrix
from ..tensors.stored import StoredTensors
from .microscaled import Microscaled, is_microscaled
from .modules import Awq, Gptq, Mxfp4, Parts, Scaled

log = logging.getLogger(__name__)

METHODS = (
    "gptq",
    "awq",
    "compressed-tensors",
    "fp8",
    "fbgemm_fp8",
    "mxfp4",
    "mxfp8",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mxfp8",
    "modelopt_mixed",
)
MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "MXFP8", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
SEPARATE = "hf_quant_config.json"  # where NVIDIA's and Inkling's checkpoints declare their scheme
LAYOUTS = {  # the supported layouts of each method
    "gptq": ("gptq", "gptq_v2"),
    "awq": ("gemm",),
    "compressed-tensors": (
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mixed-precision",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
    ),
}
# A quantised module's name ends in a dot, or is that of all of a layer's experts.
MARKS = re.compile(r"(.*\.(?:w13_|w2_)?)(?:qweight|weight_scale|weight_scale_inv)|(.*_proj)_blocks")
# Tensors for quantising activations and the cache, which samebits keeps wider.
OF_ACTIVATIONS = re.compile(
    r"\.((input|output|[kvq]|kv)_(scale|zero_point)|activation_scale|input_scale_ub"
    r"|input_global_scale)$"
)


def quantization_of(config: Settings, files: SmallFiles) -> Settings | None:
    """The settings of a checkpoint's quantisation, or None if it has none."""
    declared = config.section("quantization_config")
    if not declared.values:
        separate = Settings(files.json(SEPARATE), file=SEPARATE)
        declared = separate.section("quantization")
        if separate.section("model").get("parameter_groups"):  # Inkling's tensors say the rest
            return Settings({"quant_method": "modelopt"}, file=SEPARATE)
        if not declared.get("quant_algo"):
            return None
    is_unnamed = declared.get("quant_algo") and not declared.get("quant_method")
    return declared.with_values(quant_method="modelopt") if is_unnamed else declared


def check_quantization(quantization: Settings) -> None:
    """Refuse an unsupported quantisation, before any weights are fetched."""
    if (method := quantization.get("quant_method")) not in METHODS:
        quantization.refuse("quant_method", f"; these are: {', '.join(METHODS)}")
    for settings in (quantization, *_groups(quantization)):
        for key in ("checkpoint_format", "format", "version"):
            layout = str(settings.get(key, "")).lower().removeprefix("awqlinearversion.")
            is_about_it = key != "version" or method == "awq"
            if layout and is_about_it and layout not in LAYOUTS.get(method, (layout,)):
                settings.refuse(key, f"; these are: {', '.join(LAYOUTS[method])}")
    quantization.forbid("transform_config", "is_marlin_format", "rotation", "adapter")
    quantization.section("sparsity_config").require(format="dense")
    if method == "awq":
        quantization.require(bits=4)
    if method.startswith("modelopt"):
        layers = quantization.section("quantized_layers")
        for settings in (quantization, *map(layers.section, layers.values)):
            if settings.get("quant_algo") not in (None, "MIXED_PRECISION", *MODELOPT_ALGORITHMS):
                settings.refuse("quant_algo", f"; these are: {', '.join(MODELOPT_ALGORITHMS)}")


class QuantizedTensors:
    def __init__(self, stored: StoredTensors, settings: Settings) -> None:
        self._stored, self._settings = stored, settings
        self._matrices: dict[str, StoredMatrix] = {}
        _respell_bare_scales(stored.entries)
        _share_scales_with_shards(stored.entries)
        hidden = set(filter(OF_ACTIVATIONS.search, stored.names()))
        rounds = any(group.get("input_activations") for group in _groups(settings))
        if hidden or rounds or settings.get("activation_scheme"):
            log.info("The checkpoint's quantisation of activations is not used")
        for match in filter(None, map(MARKS.fullmatch, stored.names())):
            parts = Parts(match[1] or match[2], stored.entries)
            try:
                matrix = self._open(parts, is_stack=bool(match[2]))
                self._matrices[match[2] or f"{match[1]}weight"] = matrix
            except (ArithmeticError, IndexError, KeyError, TypeError, ValueError) as error:
                raise ValueError(
                    f"the tensors of {parts.module.rstrip('.')} are not as "
                    f"{settings.get('quant_method')} stores them: {error}"
                ) from None
            hidden |= parts.used
            matrix.files = tuple({stored.entries[name].path for name in parts.used})
            if "qweight" in parts and "bias" in parts and not parts["bias"].any():
                hidden.add(f"{parts.module}bias")  # AutoGPTQ gave every module one
        self._names = stored.names() - hidden | self._matrices.keys()

    def names(self) -> Set[str]:
        return self._names

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        if not (matrix := self._matrices.get(name)):
            return self._stored.dtype(name, shape)
        if math.prod(matrix.shape) != math.prod(shape):
            raise ValueError(
                f"the tensor {name} has shape {matrix.shape}; config.json implies {shape}"
            )
        return matrix.dtype

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        if matrix := self._matrices.get(name):
            return matrix.floats(start, stop)
        return self._stored.read(name, shape, start, stop, row)

    def rows(self, name: str, shape: Shape) -> StoredMatrix:
        if name not in self._matrices:
            return self._stored.rows(name, shape)
        self.dtype(name, shape)
        return self._matrices[name]

    def matrix(self, name: str) -> StoredMatrix | None:
        return self._matrices.get(name)

    def _open(self, parts: Parts, is_stack: bool) -> StoredMatrix:
        settings, method = self._settings, self._settings.get("quant_method")
        if is_stack:
            experts, stack = parts.entry("_scales").shape[0], Mxfp4(parts)
            return _in_halves(stack, experts) if parts.module.endswith("gate_up_proj") else stack
        group_size = settings.size("group_size", -1, least=-1)
        if method == "gptq":
            is_first_version = (
                settings.get("checkpoint_format", settings.get("format")) != "gptq_v2"
            )
            return Gptq(parts, group_size, is_first_version, _gptqmodel_release(settings))
        if method == "awq":
            return Awq(parts, group_size)
        layouts = [str(x.get("format")) for x in (settings, *_groups(settings))]
        if is_microscaled(
            parts, method.startswith(("modelopt", "mxfp8")) or "mxfp8-quantized" in layouts
        ):
            matrix, is_gated = Microscaled(parts), parts.module.endswith("w13_")
            return _in_halves(matrix, parts.entry("weight").shape[0]) if is_gated else matrix
        weights = [group.section("weights") for group in _groups(settings)]
        named = [
            settings.sizes("weight_block_size"),
            *(x.sizes("block_structure") for x in weights),
        ]
        named += [[1, x.size("group_size", -1, least=-1)] for x in weights]
        return Scaled(parts, method, [(x[0], x[1]) for x in named if len(x) == 2 and min(x) > 0])


def _in_halves(alternating: StoredMatrix, experts: int) -> StoredMatrix:
    """Experts whose gates and multipliers alternate, with each one's gates first."""
    return alternating[np.arange(len(alternating)).reshape(experts, -1, 2).swapaxes(1, 2).ravel()]


def _respell_bare_scales(entries: dict[str, TensorEntry]) -> None:
    """Give DeepSeek 4's `scale` the usual name, and its pairs of 4-bit floats the usual type."""
    for module in [name.removesuffix("scale") for name in entries if name.endswith(".scale")]:
        weight = entries.get(f"{module}weight")
        if weight and weight.dtype in ("F8_E4M3", "I8", "U8"):
            entries[f"{module}weight_scale_inv"] = entries.pop(f"{module}scale")
            entries[f"{module}weight"] = weight._replace(dtype=weight.dtype.replace("I8", "U8"))


def _share_scales_with_shards(entries: dict[str, TensorEntry]) -> None:
    """Give each shard of Qwen 4's FP8 n-gram table the one scale that the table has."""
    shards = filter(None, (re.fullmatch(r"(.*\.)shard_\d+\.weight", x) for x in list(entries)))
    shared = {f"{x[0]}_scale": f"{x[1]}weight_scale" for x in shards}
    scales = {name: entries.pop(name) for name in {*shared.values()} & entries.keys()}
    entries |= {name: scales[source] for name, source in shared.items() if source in scales}


def _gptqmodel_release(settings: Settings) -> int | None:
    """The major version of GPTQModel, if that wrote the checkpoint."""
    match = re.search(r"gptqmodel:(\d+)", str(settings.section("meta").get("quantizer")))
    return int(match[1]) if match else None


def _groups(settings: Settings) -> list[Settings]:
    """The scheme of each group of modules in a compressed-tensors config."""
    groups = settings.section("config_groups")
    return [groups.section(name) for name, x in groups.values.items() if isinstance(x, dict)]
