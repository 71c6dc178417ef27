"""Removes the metadata that Pillow would refuse a sound image for. Pixels are never touched."""

import zlib
from collections.abc import Iterator

PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"tIME")
MAX_INFLATED_BYTES = 1 << 20  # Pillow's limit for one chunk of text
MAX_TEXT_CHUNKS = 32
JPEG_SCAN, JPEG_EXIF, JPEG_COLOUR_MARKERS = 0xDA, 0xE1, (0xE0, 0xEE)  # the JFIF and Adobe markers


def without_metadata(contents: bytes, keep_small: bool) -> bytes:
    """An image file with its metadata removed.

    With `keep_small`, only a PNG's damaged or oversized chunks are removed. Otherwise everything
    is, except EXIF, which holds the orientation.
    """
    if contents.startswith(PNG):
        return PNG + b"".join(_png_chunks(contents, MAX_TEXT_CHUNKS if keep_small else 0))
    if contents.startswith(JPEG) and not keep_small:
        return JPEG + b"".join(_jpeg_segments(contents))
    return contents


def _png_chunks(contents: bytes, room: int) -> Iterator[bytes]:
    at = len(PNG)
    while at + 12 <= len(contents):
        chunk = contents[at : at + 12 + int.from_bytes(contents[at : at + 4])]
        at, kind = at + len(chunk), chunk[4:8]
        is_ancillary = kind[:1].islower() and kind != b"tRNS"
        if is_ancillary and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            continue
        if kind in PNG_METADATA:  # of these, only a text chunk can hold an orientation
            if not room or not _is_small_text(kind, chunk[8:-4]):
                continue
            room -= 1
        yield chunk
    yield contents[at:]


def _is_small_text(kind: bytes, data: bytes) -> bool:
    _, _, text = data.partition(b"\0")
    if kind == b"tEXt" or (kind == b"iTXt" and text[:1] == b"\0"):
        return len(text) < MAX_INFLATED_BYTES
    if kind not in (b"zTXt", b"iTXt") or text[kind == b"iTXt" :][:1] != b"\0":
        return False
    deflated = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
    try:
        return (
            len(zlib.decompressobj().decompress(deflated, MAX_INFLATED_BYTES)) < MAX_INFLATED_BYTES
        )
    except zlib.error:
        return False


def _jpeg_segments(contents: bytes) -> Iterator[bytes]:
    at = len(JPEG)
    while contents[at : at + 1] == b"\xff" and at + 4 <= len(contents):
        if (marker := contents[at + 1]) in (JPEG_SCAN, 0xFF):
            break
        segment = contents[at : at + 2 + int.from_bytes(contents[at + 2 : at + 4])]
        at += len(segment)
        if not 0xE0 <= marker <= 0xEF or marker in (JPEG_EXIF, *JPEG_COLOUR_MARKERS):
            yield segment
    yield contents[at:]
