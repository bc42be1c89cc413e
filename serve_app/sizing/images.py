"""The GPU memory that images take beside the vision encoder's weights."""

from collections.abc import Mapping
from typing import Any

from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.media.vision import describe_vision, max_images
from serve_app.models.hub import model_file
from serve_app.sizing.families import Dimensions

_FILES = ("config.json", "processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
# Each says how many patches, along one side, become one token.
_MERGE_KEYS = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")


def largest_image_tokens(model: ModelSettings, config: Mapping[str, Any], *, download: bool) -> int | None:
    """0 if the model's settings turn images off, and None if its processor's settings do not tell."""
    if max_images(model) == 0:
        return 0
    if not config.get("vision_config"):
        return None
    try:
        path, *_ = [model_file(model, name, download=download) for name in _FILES]
    except StartFailed:
        return None
    try:
        layout = describe_vision(model, path.parent).layout if path else None
    except StartFailed as error:
        if download or (path and any(path.parent.glob("*processor_config.json"))):
            raise ConfigError(str(error)) from None
        return None
    return layout.most_features() if layout else None


def encoder_values(config: Mapping[str, Any], tokens: int, text_hidden: int, tensor_gpus: int) -> int:
    """On each GPU: the features of so many tokens of images, and one layer's activations for them."""
    if not isinstance(vision := config.get("vision_config"), dict):
        return 0
    size = Dimensions(vision)
    merge = next((each[key] for key in _MERGE_KEYS for each in (vision, config) if each.get(key)), 1)
    patches = tokens * merge**2
    if pooled := config.get("mm_tokens_per_image"):
        patches = tokens * (size("image_size") // size("patch_size")) ** 2 // pooled
    activations = patches * (4 * size("hidden_size") + 3 * size("intermediate_size") // tensor_gpus)
    return int(activations + tokens * text_hidden * (1 + len(vision.get("deepstack_visual_indexes") or ())))
