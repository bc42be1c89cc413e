"""From an image file to the picture that a person sees in it. Gateways and workers decode alike."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

# Pillow knows many more, and starts another program for some of them.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(Exception):
    """Its message says what the file is, as in "is damaged"."""


def count_pixels(data: bytes) -> int:
    """By the file's header, with nothing decoded."""
    with _opened(data) as image:
        return image.width * image.height


def decode(data: bytes, size: tuple[int, int] | None = None) -> Image.Image:
    """The first frame, upright, in 8-bit RGB, and on white where it is transparent."""
    with _opened(data) as image:
        image.load()
        picture = _in_rgb(image)
        if (turn := _turn_of(image)) is not None:
            picture = picture.transpose(turn)
    picture.info.clear()  # so that nobody turns it again
    return picture if size in (None, picture.size) else picture.resize(size, Image.Resampling.LANCZOS)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Pillow's own way writes all the tags again, and fails on a photo that has one of the wrong type."""
    with suppress(Exception):  # a viewer shows such a file as it is stored
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise Unreadable("has 32 bits for each sample. Save it with 8 or 16")
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white
        samples = np.asarray(image)
        grey = (samples >> 8).astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            grey[samples == clear] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile", b""))[16:20] == b"CMYK":
        converted = ImageCms.profileToProfile(
            image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
        assert converted is not None
        return converted
    if image.has_transparency_data:
        white, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        white.paste(layer, mask=layer)
        return white
    return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            yield image
    except Unreadable:
        raise
    except UnidentifiedImageError:
        raise Unreadable("is not a PNG, JPEG, WebP, GIF, AVIF, BMP or TIFF file. Save it as one") from None
    except Image.DecompressionBombError:
        raise Unreadable("has more pixels than limits.image_pixels can allow. Scale it down") from None
    except Exception:  # each format's reader has errors of its own
        raise Unreadable("is damaged or cut short. Send the whole file") from None
