"""What all settings share."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


class Section(BaseModel):
    """A block of settings. An unknown key is an error, and an empty value means the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise ValueError(cls.explain_unknown(str(key)))
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        return f"unknown key '{key}'. {suggest(key, list(cls.model_fields))}"


def suggest(word: str, known: list[str]) -> str:
    """Name the nearest known word, or all of them."""
    by_lower = {name.lower(): name for name in known}
    if nearest := get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {', '.join(known)}."


any_case = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
