"""What a GGUF file's name says: its quantisation type, and the model's other parts."""

import re
from collections.abc import Iterable

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
TYPE = re.compile(r"(^|[-._])(UD-)?(I?Q\d\w*|B?F16|F32|(MX|NV)FP4\w*)(?=[-.])", re.IGNORECASE)
# Files that accompany a model: image encoders, importance matrices and drafters.
SIDECAR = re.compile(r"mmproj|imatrix|(^|/)(mtp|dflash|eagle3|dspark)-[^/]*$", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    if not (match := PART.search(name)):
        return [name]
    count = max(int(match[2]), 1)
    return [PART.sub(f"-{part:05}-of-{match[2]}", name) for part in range(1, count + 1)]


def names_of_type(files: Iterable[str], quantization: str | None = None) -> list[str]:
    """The first part of each model among the files, or of each of this quantisation type."""
    names = {parts_of(x)[0] for x in files if not SIDECAR.search(x)}
    ending = rf"(^|[-./]){re.escape(quantization)}\.gguf$" if quantization else ""
    found = sorted(x for x in names if re.search(ending, PART.sub("", x), re.IGNORECASE))
    # A type's name is also the end of its variants' names, such as UD-Q4_K_M.
    usual = [x for x in found if f"-UD-{quantization}".upper() not in x.upper()]
    return usual if len(usual) == 1 else found


def projector_among(files: Iterable[str], is_one_model: bool) -> str | None:
    """The image encoder that goes with some files' model, in its most exact type.

    Unless `is_one_model`, the files' names must show that they differ only in their types.
    """
    names = list(files)
    projectors = [x for x in names if "mmproj" in x.lower()]
    stems = [
        {TYPE.sub("", PART.sub("", x)) for x in kind} for kind in (projectors, names_of_type(names))
    ]
    if len(stems[0]) != 1 or not (is_one_model or len(stems[1]) == 1):
        return None
    return min(projectors, key=lambda x: [kind not in x.upper() for kind in ("BF16", "F16", "F32")])
