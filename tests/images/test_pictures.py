"""Images as people have them."""

import base64
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile
from support.driving import greedy, run
from support.images import data_url, file_of, picture, seeing

from samebits import LLM
from samebits.media import pictures
from samebits.media.pictures import UndecodedImage

PHOTO = picture(24, 16)


def pixels(given):
    return np.asarray(UndecodedImage(given).decode().decode())


def claiming(width, height):
    """A PNG whose header has this size."""
    contents = bytearray(file_of(PHOTO))
    contents[16:24] = struct.pack(">II", width, height)
    contents[29:33] = struct.pack(">I", zlib.crc32(contents[12:29]))
    return bytes(contents)


def test_every_lossless_form_has_the_same_digest():
    encoded = base64.b64encode(file_of(PHOTO)).decode()
    forms = [PHOTO, np.asarray(PHOTO), file_of(PHOTO), file_of(PHOTO, "WEBP", lossless=True)]
    forms += [PHOTO.convert("RGBA"), data_url(PHOTO)]
    forms += [
        f"data:image/jpeg;base64,{text}"
        for text in (
            base64.encodebytes(file_of(PHOTO)).decode(),
            base64.urlsafe_b64encode(file_of(PHOTO)).decode().rstrip("="),
            quote(encoded, safe=""),
        )
    ]
    assert len({UndecodedImage(form).decode().digest for form in forms}) == 1
    assert (pixels(forms[-1]) == np.asarray(PHOTO)).all()


def test_the_same_bytes_in_another_shape_are_another_picture():
    wide, tall = (Image.frombytes("RGB", size, PHOTO.tobytes()) for size in ((24, 16), (16, 24)))
    assert UndecodedImage(wide).decode().digest != UndecodedImage(tall).decode().digest


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert (
        pixels(file_of(PHOTO, kind, exif=exif)) == np.rot90(pixels(file_of(PHOTO, kind)), -1)
    ).all()


def test_transparency_is_shown_on_white():
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 51]]], np.uint8)
    assert pixels(file_of(Image.fromarray(rgba))).tolist() == [
        [[255] * 3, [0] * 3, [255, 204, 204]]
    ]
    grey = Image.fromarray(rgba[..., 2:])
    assert pixels(file_of(grey)).tolist() == [[[255] * 3, [0] * 3, [204] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_entry(kind):
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette([9, 9, 9, 10, 20, 30, 200, 0, 0])
    found = pixels(file_of(image, kind, transparency=0))
    assert found.tolist() == [[[255] * 3, [10, 20, 30], [200, 0, 0]]]


def test_an_animation_is_its_first_frame():
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    assert (pixels(file_of(red, "GIF", save_all=True, append_images=[blue])) == [255, 0, 0]).all()


def test_grey_of_1_8_and_16_bits():
    levels = np.array([[0, 100, 255]], np.uint8)
    for array in (levels, levels.astype(np.uint16) * 257):
        assert (pixels(file_of(Image.fromarray(array))) == levels[..., None]).all()
    assert pixels(file_of(Image.fromarray(levels > 0)))[..., 0].tolist() == [[0, 255, 255]]


def test_cmyk():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert abs(pixels(file_of(cyan, "JPEG")) - np.array([0, 255, 255])).max() <= 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("https://example.invalid/a.png", "not fetched"),
        (__file__, "paths are not read"),
        ("data:image/png;base64,@@", "valid base64"),
        ("data:image/png;base64,", "not a PNG"),
        (file_of(PHOTO, "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (file_of(PHOTO)[:200], "truncated or damaged"),
        (claiming(9000, 9000), "9000 by 9000 pixels"),
        (claiming(10**5, 10**5), "more than the limit"),
        (np.zeros((4, 4, 3)), "uint8"),
        (None, "an image must be"),
    ],
    ids=lambda x: x if isinstance(x, str) and x != __file__ else type(x).__name__,
)
def test_refusals(given, message):
    with pytest.raises(ValueError, match=message):
        pixels(given)


def test_limits_are_checked_before_anything_is_decoded(folders, monkeypatch):
    images = [file_of(PHOTO), *[claiming(8000, 8000)] * 5]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with LLM(folders["qwen3_5_vl"]) as llm, pytest.raises(ValueError, match="pixels in all"):
        run(llm, seeing("qwen3_5_vl", *images), greedy())


BROKEN_EXIF = b"Exif\0\0ZZZZ\0\0\0\x08junk"


@pytest.mark.parametrize(
    ("kind", "options"),
    [("JPEG", {"dpi": (72, 72)}), ("JPEG", {}), ("PNG", {}), ("WEBP", {"lossless": True})],
)
def test_broken_exif_costs_nothing(kind, options):
    sound, broken = (file_of(PHOTO, kind, **options, **x) for x in ({}, {"exif": BROKEN_EXIF}))
    assert sound != broken and (pixels(broken) == pixels(sound)).all()


def chunk(kind, data, checksum=None):
    return (
        struct.pack(">I", len(data))
        + kind
        + data
        + struct.pack(">I", checksum or zlib.crc32(kind + data))
    )


@pytest.mark.parametrize(
    "fault",
    [
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 1_600_000)),
        chunk(b"iCCP", b"name\0\7junk"),
        chunk(b"pHYs", b"\0"),
        chunk(b"tEXt", b"a\0b", checksum=1),
    ],
    ids=["large XMP", "colour profile", "resolution", "checksum"],
)
@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
def test_a_pngs_faulty_metadata_costs_neither_the_pixels_nor_the_orientation(fault, at):
    (exif := Image.Exif())[0x0112] = 6
    contents = file_of(PHOTO, exif=exif)
    assert (pixels(contents[:at] + fault + contents[at:]) == np.rot90(np.asarray(PHOTO), -1)).all()


def test_a_jpegs_cut_colour_profile_costs_nothing():
    contents, segment = file_of(PHOTO, "JPEG"), b"\xff\xe2\0\x0eICC_PROFILE\0"
    assert (pixels(contents[:2] + segment + contents[2:]) == pixels(contents)).all()


def test_deep_grey_keeps_its_transparency_and_its_scale():
    deep = np.arange(24 * 16, dtype=np.uint16).reshape(16, 24) * 150
    grey = (deep >> 8).astype(np.uint8)
    assert (pixels(Image.fromarray(deep.astype(np.int32))) == pixels(grey)).all()
    clear = file_of(Image.fromarray(deep), transparency=0)
    assert (pixels(clear) == pixels(np.where(deep == 0, np.uint8(255), grey))).all()


def test_images_are_decoded_one_at_a_time(monkeypatch):
    decoding, seen, upright = [], [], pictures._upright_rgb

    def slowly(image):
        decoding.append(image)
        time.sleep(0.01)
        seen.append(len(decoding))
        return upright(decoding.pop())

    monkeypatch.setattr(pictures, "_upright_rgb", slowly)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: UndecodedImage(file_of(PHOTO)).decode(), range(6)))
    assert seen == [1] * 6
