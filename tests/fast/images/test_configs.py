"""What a model's files and its `vllm` block say of images."""

import json

import pytest

from serve_app.config.model import ModelSettings
from serve_app.engines.vllm.formats import with_image_defaults
from serve_app.media.vision import describe_vision

QWEN = {"processor_class": "Qwen2_5_VLProcessor", "min_pixels": 3136, "max_pixels": 12_845_056}
PIXTRAL = {"processor_class": "PixtralProcessor", "patch_size": 14, "size": {"longest_edge": 1540}}


def vision_of(folder, processor, **settings):
    (folder / "config.json").write_text(json.dumps({"vision_config": {"hidden_size": 8}}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return describe_vision(ModelSettings(model=str(folder), **settings), folder)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 16_384),
        ({"image_processor": {"max_pixels": 784 * 100}}, 100),
        ({"vllm": {"mm_processor_kwargs": {"fps": 2, "size": {"longest_edge": 784 * 400}}}}, 400),
        ({"vllm": {"mm_processor_kwargs": {"images_kwargs": {"max_pixels": 784 * 900}}}}, 900),
    ],
)
def test_settings_win_over_the_processors_file(tmp_path, settings, tokens):
    assert vision_of(tmp_path, QWEN, **settings).layout.most_features() == pytest.approx(tokens, rel=0.11)


@pytest.mark.parametrize(
    ("processor", "block", "reason"),
    [
        ({"processor_class": "InternVLProcessor"}, {}, "not yet with InternVLProcessor"),
        ({}, {}, "no preprocessor_config.json"),
        (QWEN | {"do_resize": False}, {}, "do_resize"),
        (QWEN, {"language_model_only": True}, "text only"),
        (QWEN, {"limit_mm_per_prompt": {"image": {"count": 0}}}, "text only"),
        (PIXTRAL, {"config_format": "mistral"}, "remove vllm.config_format"),
    ],
)
def test_a_vision_model_that_cannot_take_images_says_why(tmp_path, processor, block, reason):
    vision = vision_of(tmp_path, processor, vllm=block)

    assert vision.layout is None and reason in vision.refusal


def test_vllm_loads_a_mistral_model_in_the_format_whose_images_the_gateway_knows(tmp_path):
    vision_of(tmp_path, PIXTRAL)

    arguments = with_image_defaults({"load_format": "runai_streamer"}, ModelSettings(model=str(tmp_path)))

    assert (arguments["config_format"], arguments["load_format"]) == ("hf", "runai_streamer")
    assert arguments["limit_mm_per_prompt"] == {"video": 0, "audio": 0}
