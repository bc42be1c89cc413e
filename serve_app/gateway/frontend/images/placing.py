"""Where a chat's pictures go in its prompt, and how many tokens they take there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from serve_app.core.errors import GenerationFailed, InvalidRequest
from serve_app.core.prompt import Chat, ImageText
from serve_app.core.request import Image
from serve_app.gateway.frontend.images.pictures import IllustratedChat, Picture
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.text.chat.images import slots_in
from serve_app.media.layouts import Layout


@dataclass(frozen=True)
class Placed:
    layout: Layout
    text: str  # with every image expanded, as the model's processor would write it
    pictures: Sequence[tuple[Picture, int]]  # in the prompt's order, each with its count of features


def place(chat: IllustratedChat, render: Callable[[Chat], str]) -> Placed:
    layout = chat.layout
    # A template may move a message, such as a tool's result, or leave it out.
    order = slots_in(draft := render(chat))
    if missing := set(range(len(chat.pictures))) - set(order):
        where = chat.pictures[min(missing)].where
        raise InvalidRequest(
            f"The model's chat template leaves out '{where}'. Put it in a user's turn.", where
        )
    for token in (layout.marker, layout.image_token):
        if token in draft:
            raise InvalidRequest(
                f"The text holds {token}, which this model takes for an image. Beside images, leave it out.",
                "messages",
            )
    first, *rest = render(replace(chat, image_text=ImageText(layout.marker, layout.written))).split(
        layout.marker
    )
    if len(rest) != len(order):
        raise InvalidRequest(
            f"The model's chat template wrote {len(rest)} of {len(order)} images. Put them in users' turns.",
            "messages",
        )
    pieces, pictures = [first], []
    for slot, following in zip(order, rest, strict=True):
        picture = chat.pictures[slot]
        try:
            expansion = layout.expansion(*picture.size)
        except ValueError as error:
            width, height = picture.size
            raise InvalidRequest(
                f"The model cannot take '{picture.where}' at {width} by {height} pixels: {error}. "
                "Crop or pad it.",
                picture.where,
            ) from None
        pieces += (expansion, following)
        pictures.append((picture, expansion.count(layout.image_token)))
    return Placed(layout, "".join(pieces), pictures)


def locate(placed: Placed, ids: list[int], model: ServedModel) -> tuple[Image, ...]:
    layout, tokenizer = placed.layout, model.text.tokenizer
    marker_ids, feature_ids = (
        tokenizer.encode_start(token, 2, special=False) for token in (layout.marker, layout.image_token)
    )
    positions = [at for at, token_id in enumerate(ids) if token_id == feature_ids[0]]
    if len(marker_ids + feature_ids) != 2 or len(positions) != sum(count for _, count in placed.pictures):
        raise GenerationFailed(
            f"The tokenizer or the image settings of '{model.settings.name}' do not fit this prompt's images."
        )
    images, used = [], 0
    for picture, count in placed.pictures:
        start, end = positions[used], positions[(used := used + count) - 1] + 1
        images.append(
            Image(
                data=picture.data,
                size=picture.size,
                digest=picture.digest,
                marker_id=marker_ids[0],
                start=start,
                end=end,
            )
        )
    return tuple(images)
