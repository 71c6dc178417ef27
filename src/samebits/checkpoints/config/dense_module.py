"""sentence-transformers' Dense module: a linear layer whose weights lie in a folder of its own."""

from typing import Literal, NamedTuple

from ..files import SmallFiles
from .settings import Settings

DenseActivation = Literal["tanh", "relu", "gelu", "silu"] | None

ACTIVATIONS: dict[str, DenseActivation] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
KEYS = "in_features out_features bias activation_function module_input_name module_output_name"
PREFIX = "modules."  # begins the names that such a folder's tensors get


class DenseModule(NamedTuple):
    name: str  # of its linear layer among the model's tensors
    shape: tuple[int, int]  # [outputs, inputs]
    bias: bool
    activation: DenseActivation


def read_dense_module(settings: Settings, folder: str) -> DenseModule:
    settings.forbid(*sorted(settings.values.keys() - KEYS.split()))
    settings.require(
        module_input_name="sentence_embedding", module_output_name="sentence_embedding"
    )
    package, _, name = str(settings.get("activation_function", "torch.nn.Tanh")).rpartition(".")
    if name not in ACTIVATIONS or not package.startswith("torch."):
        settings.refuse("activation_function", f"; these of torch.nn are: {', '.join(ACTIVATIONS)}")
    shape = settings.size("out_features"), settings.size("in_features")
    bias = settings.flag("bias", True)
    return DenseModule(f"{PREFIX}{folder}.linear", shape, bias, ACTIVATIONS[name])


def dense_folders(files: SmallFiles) -> list[str]:
    """The folders of the Dense modules that modules.json lists."""
    try:
        listed = files.json_list("modules.json") if files.has("modules.json") else []
    except ValueError:
        return []  # pooling reports it, and a language model still generates
    modules = (module for module in listed if isinstance(module, dict))
    return [str(x.get("path")) for x in modules if str(x.get("type")).endswith(".Dense")]
