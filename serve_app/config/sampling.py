"""A model's own defaults for sampling."""

from typing import Any

from pydantic import Field, PositiveInt, create_model, model_validator

from serve_app.config.base import Section
from serve_app.core.request import OPTION_TYPES, OPTIONS

_FIELDS: dict[str, Any] = {
    name: (OPTION_TYPES[name] | None, Field(None, ge=option.low, le=option.high, description=option.meaning))
    for name, option in OPTIONS.items()
    if option.model_default
}


class SamplingDefaults(create_model("OptionDefaults", __base__=Section, **_FIELDS)):  # type: ignore[misc]
    """What a request gets for a field that it leaves out. These win over `generation_config`."""

    max_tokens: PositiveInt | None = None
    """The length of a reply that would otherwise run to the end of the context. Also `max_new_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _transformers_spelling(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {"max_tokens" if key == "max_new_tokens" else key: value for key, value in data.items()}
