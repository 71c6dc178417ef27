"""Opens and decodes the images that users send. Nothing here fetches a URL or reads a path."""

import base64
import binascii
import contextlib
import hashlib
import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..util import checks
from ..util.cancellation import stop_if_cancelled
from .metadata import without_metadata

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 1 << 26  # in an image
MAX_PIXELS_IN_PROMPT = 1 << 28  # in a prompt's images


# What turns an image upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_one_at_a_time = threading.Lock()  # bounds the pixels that all requests together are decoding


@dataclass(frozen=True, kw_only=True)
class Picture:
    """A checked image.

    A file stays compressed, since a small file can hold many pixels, and a request may wait long.
    """

    contents: bytes
    is_file: bool  # otherwise the contents are RGB pixels
    size: tuple[int, int]  # width and height, once upright
    digest: bytes  # a hash of the size and the pixels

    def decode(self) -> Image.Image:
        if self.is_file:
            return _upright_rgb(_open(self.contents))
        return Image.frombytes("RGB", self.size, self.contents)


class UndecodedImage:
    """An image whose size is known and whose pixels have not been decoded."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, str):
            given = _data_of(given)
        self._file = bytes(given) if isinstance(given, bytes | bytearray) else None
        self._image = _in_memory(given) if self._file is None else _open(self._file)
        self.size = width, height = self._image.size
        if not 0 < width * height <= MAX_PIXELS:
            raise ValueError(
                f"the image has {width} by {height} pixels; it must have from 1 to {MAX_PIXELS}"
            )

    def decode(self) -> Picture:
        with _one_at_a_time:
            stop_if_cancelled()
            return self._decode()

    def _decode(self) -> Picture:
        with _decoding():
            image = _upright_rgb(_open(self._file) if self._file else self._image)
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
    """Open an image file.

    Pillow refuses some faults in metadata, so a second try leaves the metadata out.
    """
    with _decoding():
        try:
            image = Image.open(
                io.BytesIO(without_metadata(contents, keep_small=True)), formats=FORMATS
            )
        except (OSError, SyntaxError, ValueError):
            stripped = without_metadata(contents, keep_small=False)
            image = Image.open(io.BytesIO(stripped), formats=FORMATS)
        return image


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
        raise ValueError(f"the image has more than the limit of {MAX_PIXELS} pixels") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(f"the image is truncated or damaged: {error}") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    """The image's first frame as upright RGB, with transparent parts on white."""
    image.load()
    if (turn := _turn_of(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I"):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # EXIF that cannot be read says nothing
        return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Reduce deep grey to 8 bits, where converting would clip.

    Mode "I" counts as 16 bits if it needs more than 8.
    """
    values = np.asarray(image)
    shift = 8 if image.mode != "I" or values.max() > 255 else 0
    grey = Image.fromarray((values.clip(0, 65535) >> shift).astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray((values != transparent).astype(np.uint8) * np.uint8(255)))
    return grey
