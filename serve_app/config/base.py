"""What all settings share."""

from datetime import date
from difflib import get_close_matches
from typing import Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)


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

    @field_validator("*", mode="wrap")
    @classmethod
    def _as_meant(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """YAML guesses each value's type from its spelling, without knowing the setting."""
        try:
            result = validate(value)
        except ValidationError as error:
            wanted = {problem["type"] for problem in error.errors() if len(problem["loc"]) <= 1}
            if "list_type" in wanted and isinstance(value, str | int) and "," not in str(value):
                return cls._as_meant([value], validate)
            if "string_type" in wanted:
                return validate(list(map(_as_text, value)) if isinstance(value, list) else _as_text(value))
            raise
        if isinstance(value, bool) and type(result) in (int, float):
            raise ValueError("this takes a number, not yes or no.")
        return result

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        return f"unknown key '{key}'. {suggest(key, list(cls.model_fields))}"


def _as_text(value: Any) -> Any:
    if isinstance(value, bool | float):  # `no` and `1.10` cannot be spelt again from False and 1.1
        raise ValueError(f"this takes text, and YAML reads it as {value}. Put it in quotes.")
    return str(value) if type(value) in (int, date) else value


def suggest(word: str, known: list[str]) -> str:
    """Name the nearest known word, or all of them."""
    by_lower = {name.lower(): name for name in known}
    if nearest := get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {', '.join(known)}."


any_case = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
