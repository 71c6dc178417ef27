"""How each family resizes and cuts an image, by the settings of transformers' processors."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from ..backends.specs import Array
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config.settings import Settings
from ..util import checks
from .pictures import MAX_PIXELS

FILE = "preprocessor_config.json"
COMMON = {"resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"}

Size = tuple[int, int]  # width and height


class Layout(NamedTuple):
    grids: list[tuple[int, int]]  # the rows and columns of each tile's tokens
    text: str  # what replaces the image's placeholder, with one row token for each tile


class Tiler(ABC):
    placeholder: str  # the token that stands for an image in a prompt
    row_token: str | None = None  # the token of a tile's positions, if it is not the placeholder
    padding = ""  # the line breaks that go before and after an image
    options: tuple[str, ...]  # the settings that it reads, besides the common ones
    usual: ClassVar[dict[str, Any]]
    one_tile: ClassVar[dict[str, Any]] = {}  # the settings under which an image is not cut
    patch: int  # pixels along a side
    merge: int  # patches along a token's side
    frames = 1  # how many video frames the encoder makes of a still image

    def __init__(self, settings: Settings, model: Settings) -> None:
        settings.require(do_resize=True)
        self.settings = settings = settings.with_defaults(**self.usual)
        filters = [x.value for x in Image.Resampling]
        checks.one_of(f"resample in {FILE}", settings.get("resample"), filters)
        self._resample = Image.Resampling(settings.get("resample"))
        levels = np.tile(np.arange(256.0), (3, 1))
        if settings.flag("do_rescale", True):
            levels *= settings.number("rescale_factor", 1 / 255)
        if settings.flag("do_normalize", True):
            levels -= _by_channel(settings, "image_mean")
            levels /= _by_channel(settings, "image_std")
        self._levels = levels.astype(np.float32)  # each byte's normalised value, by channel

    @abstractmethod
    def layout(self, size: Size) -> Layout: ...

    @abstractmethod
    def cut(self, image: Image.Image) -> list[Image.Image]: ...

    def patches(self, tile: Image.Image) -> tuple[Array, Array]:
        """A tile's patches as rows, and each patch's [row, column].

        A token's patches are consecutive.
        """
        patch, merge = self.patch, self.merge
        rows, columns = tile.height // patch, tile.width // patch
        squares = np.indices((rows, columns)).reshape(2, rows // merge, merge, -1, merge)
        coordinates = squares.swapaxes(2, 3).reshape(2, -1)
        pixels = np.asarray(tile)[: rows * patch, : columns * patch]
        pixels = pixels.reshape(rows, patch, columns, patch, 3)[coordinates[0], :, coordinates[1]]
        channels = [self._levels[i].take(pixels[..., i]) for i in range(3)]
        frames = np.stack([channel for channel in channels for _ in range(self.frames)], axis=1)
        return frames.reshape(rows * columns, -1), coordinates

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self._resample)


class Idefics3Tiler(Tiler):
    """Cuts the enlarged image into squares, and adds one square of the whole image."""

    placeholder = "<image>"
    options = ("size", "max_image_size", "do_image_splitting")
    one_tile: ClassVar = {"do_image_splitting": False}
    usual: ClassVar = {
        "resample": Image.Resampling.LANCZOS.value,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
    }

    def __init__(self, settings: Settings, model: Settings) -> None:
        super().__init__(settings, model)
        settings, vision = self.settings, model.section("vision_config")
        self._longest = settings.section("size").size("longest_edge")
        checks.integer(f"size.longest_edge in {FILE}", self._longest, 1, 4096)
        self._splits = settings.flag("do_image_splitting", True)
        self._side, self.patch = vision.size("image_size", 224), vision.size("patch_size", 32)
        settings.section("max_image_size").require(longest_edge=self._side)
        self.merge = model.with_defaults(scale_factor=2).divisor(
            "scale_factor", self._side // self.patch
        )

    def layout(self, size: Size) -> Layout:
        columns, rows = (length // self._side for length in self._sizes(size)[1])
        around, text = "<fake_token_around_image>", ""
        if rows * columns > 1:
            for row in range(1, rows + 1):
                names = (f"<row_{row}_col_{column}>" for column in range(1, columns + 1))
                text += "".join(around + name + self.placeholder for name in names) + "\n"
            text += "\n"
        text += f"{around}<global-img>{self.placeholder}{around}"
        tokens = self._side // self.patch // self.merge
        return Layout([(tokens, tokens)] * text.count(self.placeholder), text)

    def cut(self, image: Image.Image) -> list[Image.Image]:
        side = self._side
        for size in self._sizes(image.size):
            image = self._resized(image, size)
        if image.size == (side, side):
            return [image]
        corners = [
            (x, y) for y in range(0, image.height, side) for x in range(0, image.width, side)
        ]
        squares = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*squares, self._resized(image, (side, side))]

    def _sizes(self, size: Size) -> tuple[Size, Size]:
        """The image's two successive sizes: fitted to the longest edge, and then to
        whole squares.
        """
        width, height = _with_longest(size, self._longest)
        if size[0] >= size[1]:
            first = width, max(height + height % 2, 1)
        else:
            first = max(width + width % 2, 1), height
        if not self._splits:
            return first, (self._side, self._side)
        width, height = _with_longest(first, self._whole_squares(max(first)))
        return first, (self._whole_squares(width), self._whole_squares(height))

    def _whole_squares(self, length: int) -> int:
        return max(math.ceil(length / self._side), 1) * self._side


class QwenTiler(Tiler):
    """Makes one tile of about the image's shape, within bounds on its area."""

    placeholder = "<|image_pad|>"
    options = ("size", "min_pixels", "max_pixels")
    usual: ClassVar = {
        "resample": Image.Resampling.BICUBIC.value,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    }

    def __init__(self, settings: Settings, model: Settings) -> None:
        super().__init__(settings, model)
        settings, vision = self.settings, model.section("vision_config")
        self.patch, self.merge = vision.size("patch_size", 16), vision.size("spatial_merge_size", 2)
        self.frames = vision.size("temporal_patch_size", 2)
        settings.require(
            patch_size=self.patch, merge_size=self.merge, temporal_patch_size=self.frames
        )
        areas = settings.section("size")
        self._least = settings.size("min_pixels", areas.get("shortest_edge"))
        self._most = settings.size("max_pixels", areas.get("longest_edge"))
        checks.integer(f"the least number of pixels in {FILE}", self._least, 1, MAX_PIXELS)

    def layout(self, size: Size) -> Layout:
        if max(size) > 200 * min(size):
            raise ValueError(f"the image's sides, {size[0]} and {size[1]}, differ over 200 times")
        columns, rows = self._tokens(size)
        return Layout([(rows, columns)], self.placeholder)

    def cut(self, image: Image.Image) -> list[Image.Image]:
        columns, rows = self._tokens(image.size)
        unit = self.patch * self.merge
        return [self._resized(image, (columns * unit, rows * unit))]

    def _tokens(self, size: Size) -> list[int]:
        unit, area = self.patch * self.merge, size[0] * size[1]
        nearest = [round(length / unit) for length in size]
        if math.prod(nearest) * unit**2 > self._most:
            shrinkage = math.sqrt(area / self._most)
            return [max(math.floor(length / shrinkage / unit), 1) for length in size]
        if math.prod(nearest) * unit**2 < self._least:
            growth = math.sqrt(self._least / area)
            return [math.ceil(length * growth / unit) for length in size]
        return nearest


class Gemma3Tiler(Tiler):
    """Makes one square of the whole image."""

    placeholder, row_token, padding = "<start_of_image>", "<image_soft_token>", "\n\n"
    options = ()
    usual: ClassVar = {
        "resample": Image.Resampling.BILINEAR.value,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"height": 224, "width": 224},
    }

    def __init__(self, settings: Settings, model: Settings) -> None:
        super().__init__(settings, model)
        settings, vision = self.settings, model.section("vision_config")
        settings.forbid("do_pan_and_scan")
        self._side, self.patch = vision.size("image_size", 224), vision.size("patch_size", 16)
        settings.section("size").require(height=self._side, width=self._side)
        count = model.size("mm_tokens_per_image", 256)
        self._tokens = math.isqrt(count)  # along a side
        self.merge, rest = divmod(self._side // self.patch, self._tokens)
        if rest or self._tokens**2 != count:
            model.refuse("mm_tokens_per_image", "; the tokens must divide the patches into squares")

    def layout(self, size: Size) -> Layout:
        text = f"{self.placeholder}{self.row_token}<end_of_image>"
        return Layout([(self._tokens, self._tokens)], text)

    def cut(self, image: Image.Image) -> list[Image.Image]:
        return [self._resized(image, (self._side, self._side))]


TILERS: dict[str, type[Tiler]] = {  # by model_type
    "gemma3": Gemma3Tiler,
    "qwen3_vl": QwenTiler,
    "qwen3_vl_moe": QwenTiler,
    "idefics3": Idefics3Tiler,
    "smolvlm": Idefics3Tiler,
    "qwen3_5": QwenTiler,
    "qwen3_5_moe": QwenTiler,
}


def read_tiler(checkpoint: Checkpoint, overrides: dict[str, Any] | None) -> Tiler | None:
    """The checkpoint's tiler, or None if its family takes no images or its processor's settings are
    absent.
    """
    kind = TILERS.get(str(checkpoint.config.get("model_type")))
    if not kind:
        return None
    newer = Settings(checkpoint.files.json("processor_config.json"), file="processor_config.json")
    if not (stored := newer.section("image_processor").values or checkpoint.files.json(FILE)):
        return None
    for name in overrides or {}:
        checks.one_of("each key of mm_processor_kwargs", name, sorted({*COMMON, *kind.options}))
    return kind(Settings(stored | (overrides or {}), file=FILE), Settings(checkpoint.config))


def _with_longest(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)


def _by_channel(settings: Settings, name: str) -> Array:
    given = settings.get(name)
    values = settings.one_each(name, 3) if isinstance(given, list) else [given] * 3
    if not all(type(x) in (int, float) and (x or name == "image_mean") for x in values):
        settings.refuse(name)
    return np.array(values, np.float64)[:, None]
