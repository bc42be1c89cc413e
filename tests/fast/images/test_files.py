"""Files as people send them, and the limits on them."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from serve_app.core.errors import ContextExceeded, InvalidRequest
from serve_app.core.prompt import Chat
from serve_app.gateway.frontend.images import sources
from serve_app.gateway.frontend.task import Task
from serve_app.media.decoding import decode
from tests.support.pictures import SEES, data_url, plain, portrait, saved, turn
from tests.support.text import scripted_service

CLEAN = portrait().reduce(8)
GREY = CLEAN.convert("L")


def tagged(orientation, transposition):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return CLEAN.transpose(transposition), exif


def with_hole(mode):
    """Black where it is transparent, as drawing programs leave it."""
    image = CLEAN.convert(mode)
    image.paste(Image.new(mode, (20, 20)), (0, 0))
    return image


def whitened(image):
    image = image.convert("RGB")
    image.paste("white", (0, 0, 20, 20))
    return image


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright_by_its_exif(kind):
    turns = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}
    for orientation, name in turns.items():
        image, exif = tagged(orientation, Image.Transpose[name])
        data = saved(image, kind, exif=exif, **({"quality": 100} if kind in ("JPEG", "WEBP") else {}))
        assert np.abs(np.asarray(decode(data), int) - np.asarray(CLEAN)).mean() < 4, orientation


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_sloppy_tag_does_not_keep_a_photo_from_being_read(kind):
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4sI", 0x011A, 2, 3, b"72", 0)
    turned = saved(CLEAN.transpose(Image.Transpose.ROTATE_90), kind, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    for data in (turned, saved(CLEAN, kind, exif=b"Exif\0\0no tags here")):
        assert np.abs(np.asarray(decode(data), int) - np.asarray(CLEAN)).mean() < 16


def test_every_kind_of_file_gives_the_pixels_of_a_clean_one():
    deep = np.asarray(GREY).astype(np.uint16) * 257
    palette = CLEAN.quantize(100)
    palette.paste(255, (0, 0, 20, 20))
    files = {
        "RGBA": (saved(with_hole("RGBA")), whitened(CLEAN)),
        "grey with alpha": (saved(with_hole("LA")), whitened(GREY)),
        "GIF": (saved(palette, "GIF", transparency=255), whitened(palette)),
        "WebP": (saved(with_hole("RGBA"), "WEBP", lossless=True), whitened(CLEAN)),
        "16 bits": (saved(Image.fromarray(deep)), GREY.convert("RGB")),
        "16 bits, big-endian": (saved(Image.fromarray(deep.astype(">u2")), "TIFF"), GREY.convert("RGB")),
        "CMYK": (saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
        "BMP": (saved(CLEAN, "BMP"), CLEAN),
        "animated": (saved(CLEAN, save_all=True, append_images=[CLEAN.rotate(90)]), CLEAN),
    }
    assert [name for name, (data, clean) in files.items() if decode(data).tobytes() != clean.tobytes()] == []
    printed = decode(saved(CLEAN.convert("CMYK"), "JPEG", quality=100))
    assert np.abs(np.asarray(printed, int) - np.asarray(CLEAN)).mean() < 2


async def images_of(*pieces, detail=None, model=SEES, task=None, **limits):
    service = await scripted_service(model, **limits)
    run = await service.prepare(Task(prompts=[Chat([turn(*pieces, detail=detail)])], **task or {}))
    return run.prompts[0].images


async def test_a_data_url_may_be_written_in_any_usual_way(monkeypatch):
    monkeypatch.setattr(sources, "_PIECE_CHARS", 101)
    data = saved(CLEAN, "JPEG")
    digits = base64.b64encode(data).decode()
    urls = [
        data_url(data, "image/png"),
        data_url(data, "application/octet-stream;charset=utf-8"),
        "data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/jpg;BASE64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        "data:image/jpeg;base64," + quote(digits, safe=""),
    ]

    assert [image.data for image in await images_of(*urls)] == [data] * len(urls)


def claiming(width, height):
    """A small PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + plain()[24:29]
    return plain()[:12] + header + struct.pack(">I", zlib.crc32(header)) + plain()[33:]


@pytest.mark.parametrize(
    ("pieces", "limits", "message"),
    [
        ([saved(CLEAN, "JPEG")[:-300]], {}, "damaged or cut short"),
        ([saved(CLEAN)[:900]], {}, "damaged or cut short"),
        ([b"<svg/>"], {}, "is not a PNG, JPEG"),
        ([b""], {}, "is not a PNG, JPEG"),
        ([saved(CLEAN, "PCX")], {}, "is not a PNG, JPEG"),
        (["data:image/png;base64,b'iVBOR'"], {}, "is not base64"),
        (["data:image/png,text"], {}, "must start like"),
        (["file:///pictures/cat.png"], {}, "never read"),
        (["/pictures/cat.png"], {}, "never read"),
        ([claiming(9000, 9000)], {}, "81000000 pixels.*limits.image_pixels"),
        ([claiming(60_000, 60_000)], {}, "limits.image_pixels"),
        ([plain()] * 3, {"request_image_pixels": 10_000}, r"content\[2\].*limits.request_image_pixels"),
        ([plain()] * 3, {"images": 2}, "3 images, and the limit is 2.*limits.images"),
        ([plain()] * 3, {"image_bytes": 2 * len(plain())}, r"content\[2\].*limits.image_bytes"),
        ([plain(size=(500, 2))], {}, "500 by 2 pixels: one side is over 200 times"),
        ([plain(), "\x1a"], {}, "takes for an image"),
    ],
    ids=range(16),
)
async def test_a_bad_image_is_refused_before_the_queue(pieces, limits, message):
    with pytest.raises(InvalidRequest, match=message):
        await images_of(*pieces, **limits)


async def test_images_count_towards_the_context_and_are_never_cut():
    small, large = SEES | {"context_tokens": 300}, plain(size=(640, 640))

    [image] = await images_of(large, model=small)
    assert image.end - image.start == 256
    with pytest.raises(ContextExceeded, match="images alone take at least 512"):
        await images_of(large, large, model=small)
    with pytest.raises(ContextExceeded, match="max_tokens"):
        await images_of(large, model=small, task={"max_tokens": 100})
    with pytest.raises(ContextExceeded, match="never cut"):
        await images_of(large, model=small, task={"keep_prompt_tokens": 100})


async def test_low_detail_and_a_cache_salt_each_make_another_image():
    wide = plain(size=(1024, 128))
    [whole], [low] = await images_of(wide), await images_of(wide, detail="low")
    [salted] = await images_of(wide, task={"cache_salt": "mine"})

    assert (whole.size, whole.end - whole.start) == ((1024, 128), 128)
    assert (decode(low.data, low.size).size, low.end - low.start) == ((512, 64), 32)
    assert len({whole.digest, low.digest, salted.digest}) == 3
