"""Images as people have them. Nothing here fetches a URL or reads a path."""

import base64
import binascii
import contextlib
import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..util import checks

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MOST_PIXELS = 1 << 26  # in an image
MOST_PIXELS_IN_ALL = 1 << 28  # in a prompt's images


@dataclass(frozen=True, kw_only=True)
class Picture:
    """A file stays a file, since a small one can hold many pixels, and a request may wait long."""

    contents: bytes
    is_file: bool  # otherwise the contents are RGB pixels
    size: tuple[int, int]  # width and height, once upright
    digest: bytes  # of the size and the pixels

    def decode(self) -> Image.Image:
        if self.is_file:
            return _upright_rgb(_open(self.contents))
        return Image.frombytes("RGB", self.size, self.contents)


class UndecodedImage:
    """Of a file, only the header has been read."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, str):
            given = _data_of(given)
        self._file = bytes(given) if isinstance(given, bytes | bytearray) else None
        self._image = _in_memory(given) if self._file is None else _open(self._file)
        self.size = width, height = self._image.size
        if not 0 < width * height <= MOST_PIXELS:
            raise ValueError(
                f"the image has {width} by {height} pixels; it must have from 1 to {MOST_PIXELS}"
            )

    def decode(self) -> Picture:
        with _decoding():
            image = _upright_rgb(self._image)
        pixels = image.tobytes()
        digest = hashlib.sha256(b"%d by %d:" % image.size)
        digest.update(pixels)
        return Picture(
            contents=self._file or pixels,
            is_file=self._file is not None,
            size=image.size,
            digest=digest.digest(),
        )


def _data_of(url: str) -> bytes:
    head, _, data = url.lstrip().partition(",")
    if not head.lower().startswith("data:"):
        raise ValueError(
            "an image given as text must be a data: URL, as in data:image/png;base64,iVBOR...; "
            "other URLs are not fetched, and paths are not read"
        )
    # Encoders wrap lines, escape characters, drop the padding, or use the alphabet for URLs.
    digits = b"".join(unquote_to_bytes(data).split()).rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except binascii.Error:
        raise ValueError("the image's data: URL does not hold valid base64") from None


def _open(contents: bytes) -> Image.Image:
    with _decoding():
        return Image.open(io.BytesIO(contents), formats=FORMATS)


def _in_memory(given: Any) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    is_array = isinstance(given, np.ndarray) and given.dtype == np.uint8
    if not is_array or given.ndim < 2 or given.shape[2:] not in ((), (3,), (4,)):
        expected = "a PIL image, a file's bytes, a data: URL, or uint8 [height, width, channel]"
        checks.refuse("an image", expected, given)
    return Image.fromarray(given)


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError("the image is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise ValueError(f"the image has more than the limit of {MOST_PIXELS} pixels") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(f"the image is truncated or damaged: {error}") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    """What is transparent is shown on white. Of an animation, it is the first frame."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
