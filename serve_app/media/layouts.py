"""The text that each family's processor puts in place of an image, worked out from the image's size alone.

The fields have the names that the processors' own configs use. The order of the arithmetic matters: it
decides how a size on the edge between two grids is rounded.
"""

from math import ceil, floor, sqrt
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

_MOST_ASPECT = 200
_IDEFICS_LONGEST_SIDE = 4096


class Layout(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)

    tunable: ClassVar[tuple[str, ...]] = ()
    """What a model's `image_processor` may set."""

    image_token: str  # stands for one of an image's features
    do_resize: Literal[True] = True

    @property
    def marker(self) -> str:
        """The token that the processor replaces."""
        return self.image_token

    @property
    def written(self) -> str:
        """The marker, with what chat templates put around it."""
        return self.marker

    def expansion(self, width: int, height: int) -> str:
        """Raises `ValueError` for a shape that the model cannot take."""
        raise NotImplementedError

    def processor_arguments(self) -> dict[str, Any]:
        """With these, Transformers' image processor cuts an image as `expansion` does."""
        return self.model_dump(include=set(self.tunable))

    def most_features(self) -> int:
        """Of any one image."""
        shapes = [(20_000, 20_000), (20_000, 15_000), (20_000, 2_000)]
        return max(self.expansion(*shape).count(self.image_token) for shape in shapes)


class _Edge(BaseModel):
    model_config = ConfigDict(defer_build=True)

    longest_edge: PositiveInt


class Qwen(Layout):
    """A grid that keeps the image's size, within bounds on its area."""

    tunable = ("min_pixels", "max_pixels", "size")

    image_token: str = "<|image_pad|>"
    min_pixels: PositiveInt = 56 * 56
    max_pixels: PositiveInt = 28 * 28 * 1280
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2

    @property
    def written(self) -> str:
        return f"<|vision_start|>{self.marker}<|vision_end|>"

    def expansion(self, width: int, height: int) -> str:
        _check_aspect(width, height)
        cell, sides = self.patch_size * self.merge_size, (width, height)
        columns, rows = (round(side / cell) for side in sides)
        if (area := columns * rows * cell**2) > self.max_pixels:
            shrink = sqrt(width * height / self.max_pixels)
            columns, rows = (max(1, floor(side / shrink / cell)) for side in sides)
        elif area < self.min_pixels:
            grow = sqrt(self.min_pixels / (width * height))
            columns, rows = (ceil(side * grow / cell) for side in sides)
        return self.image_token * (columns * rows)

    def processor_arguments(self) -> dict[str, Any]:
        return {"size": {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}}


class Simulated(Qwen):
    image_token: str = "\x1a"
    min_pixels: PositiveInt = 32 * 32
    max_pixels: PositiveInt = 512 * 512
    patch_size: PositiveInt = 16

    @property
    def written(self) -> str:
        return self.marker


class Gemma3(Layout):
    """A fixed number of tokens, and with pan and scan as many again for each crop of a long image."""

    tunable: ClassVar[tuple[str, ...]] = (
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    image_token: str = "<image_soft_token>"
    boi_token: str = "<start_of_image>"
    eoi_token: str = "<end_of_image>"
    image_seq_length: PositiveInt = 256
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: PositiveInt = 256
    pan_and_scan_max_num_crops: PositiveInt = 4
    pan_and_scan_min_ratio_to_activate: PositiveFloat = 1.2

    @property
    def marker(self) -> str:
        return self.boi_token

    def expansion(self, width: int, height: int) -> str:
        one = f"\n\n{self.boi_token}{self.image_token * self.image_seq_length}{self.eoi_token}\n\n"
        if not (crops := self._crops(max(width, height), min(width, height))):
            return one
        listed = " ".join([one] * crops)
        return f"Here is the original image {one} and here are some crops to help you see better {listed}"

    def _crops(self, long: int, short: int) -> int:
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return 0
        least = self.pan_and_scan_min_crop_size
        crops = min(max(2, min(long // least, floor(long / short + 0.5))), self.pan_and_scan_max_num_crops)
        return crops if min(ceil(long / crops), short) >= least else 0


class Gemma3n(Gemma3):
    tunable = ()

    @property
    def marker(self) -> str:
        return self.image_token


class Gemma4(Layout):
    """The largest grid of the image's shape that a budget of tokens holds."""

    tunable = ("max_soft_tokens",)

    image_token: str = "<|image|>"
    boi_token: str = "<|image>"
    eoi_token: str = "<image|>"
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3

    def expansion(self, width: int, height: int) -> str:
        cell = self.patch_size * self.pooling_kernel_size
        scale = sqrt(self.max_soft_tokens * cell**2 / (width * height))
        cells = floor(scale * width / cell) * floor(scale * height / cell)
        cells = cells or min(max(width, height) // min(width, height), self.max_soft_tokens)
        return f"{self.boi_token}{self.image_token * cells}{self.eoi_token}"


class Pixtral(Layout):
    """Rows of cells, within a bound on the longer side."""

    tunable = ("size",)

    image_token: str = "[IMG]"
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"
    size: _Edge = _Edge(longest_edge=1024)
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 1

    @model_validator(mode="before")
    @classmethod
    def _square_patch(cls, data: dict[str, Any]) -> dict[str, Any]:
        patch = data.get("patch_size")
        return {**data, "patch_size": patch.get("height")} if isinstance(patch, dict) else data

    def expansion(self, width: int, height: int) -> str:
        shrink = max(1, max(width, height) / self.size.longest_edge)
        cell = self.patch_size * self.spatial_merge_size
        columns, rows = (ceil(floor(side / shrink) / cell) for side in (width, height))
        if not columns * rows:
            raise ValueError("its shorter side would shrink to nothing")
        return self.image_break_token.join([self.image_token * columns] * rows) + self.image_end_token

    def processor_arguments(self) -> dict[str, Any]:
        return super().processor_arguments() | {"patch_size": self.patch_size * self.spatial_merge_size}


class Idefics3(Layout):
    """Tiles of the image at a fixed size, and then the whole of it as one more."""

    tunable = ("do_image_splitting", "size")

    image_token: str = "<image>"
    image_seq_len: PositiveInt = 169
    do_image_splitting: bool = True
    size: _Edge = _Edge(longest_edge=4 * 364)
    max_image_size: _Edge = _Edge(longest_edge=364)

    @model_validator(mode="after")
    def _within_reach(self) -> Self:
        if self.size.longest_edge > _IDEFICS_LONGEST_SIDE:
            raise ValueError(f"size.longest_edge must be at most {_IDEFICS_LONGEST_SIDE}")
        return self

    def expansion(self, width: int, height: int) -> str:
        around, features = "<fake_token_around_image>", self.image_token * self.image_seq_len
        whole = f"{around}<global-img>{features}{around}"
        columns, rows = self._grid(width, height) if self.do_image_splitting else (1, 1)
        if columns * rows == 1:
            return whole
        lines = (
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{features}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join(lines) + f"\n\n{whole}"

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        long, tile = self.size.longest_edge, self.max_image_size.longest_edge
        short = _shorter_side(long, width, height)
        short = max(1, short + short % 2)
        width, height = (long, short) if width >= height else (short, long)
        along = ceil(max(width, height) / tile)
        across = ceil(_shorter_side(along * tile, width, height) / tile)
        if not across:
            raise ValueError("its shorter side would shrink to nothing")
        return (along, across) if width >= height else (across, along)


class Llava(Layout):
    """One square, cut from the image's middle."""

    image_token: str = "<image>"
    crop_size: dict[Literal["width", "height"], PositiveInt]
    do_center_crop: Literal[True] = True
    patch_size: PositiveInt
    num_additional_image_tokens: int = 0
    vision_feature_select_strategy: str = "full"

    def expansion(self, width: int, height: int) -> str:
        _check_aspect(width, height)  # it is enlarged before it is cut
        columns, rows = (side // self.patch_size for side in self.crop_size.values())
        extra = self.num_additional_image_tokens - (self.vision_feature_select_strategy == "default")
        return self.image_token * (columns * rows + extra)


def _check_aspect(width: int, height: int) -> None:
    if max(width, height) > _MOST_ASPECT * min(width, height):
        raise ValueError(f"one side is over {_MOST_ASPECT} times the other")


def _shorter_side(longer: int, width: int, height: int) -> int:
    aspect = width / height
    return int(longer / aspect if width >= height else longer * aspect)
