"""What the request bodies of all API formats share: lenient numbers, null as the default, clear refusals."""

from difflib import get_close_matches
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from serve_app.core.errors import InvalidRequest

_MOST_IGNORED = 64  # each costs a search for a near miss, and a place in a header


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number, not a boolean")
    return value


def described_as(forms: str) -> WrapValidator:
    """Give a union one complaint that lists its forms, in place of one complaint for each form."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union_type", "Input should be {forms}", {"forms": forms}) from None

    return WrapValidator(validate)


# Without it, a list of a million wrong items makes a million errors.
FIRST_ERROR = Field(fail_fast=True)

# For a body that is a field's default. Pydantic copies any other for each request, in about 20 µs.
FROZEN = ConfigDict(frozen=True)

Integer = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean)]
Strings = Annotated[list[str], FIRST_ERROR]
TokenIds = Annotated[list[StrictInt], FIRST_ERROR]
Stop = Annotated[str | Strings, described_as("a string or a list of strings")]
Texts = Annotated[
    str | TokenIds | Strings | Annotated[list[TokenIds], FIRST_ERROR],
    Field(union_mode="left_to_right"),
    described_as("a string, a list of strings, a list of token ids, or a list of such lists"),
]
Schema = Annotated[
    dict[str, Any] | str | bool,
    Field(union_mode="left_to_right"),
    described_as("a JSON Schema, as an object or as a string of JSON"),
]
# The older API formats take any value as `model`: see `exchange.served_model`.
ModelHint = Annotated[Any, WithJsonSchema({"type": "string"})]


def each_text(texts: Texts) -> list[str | list[int]]:
    """One entry for each prompt, in whichever of its four forms the field came."""
    single = isinstance(texts, str) or (texts and isinstance(texts[0], int))
    return [texts] if single else list(texts)  # type: ignore[list-item, arg-type]


def stop_strings(stop: Stop | None) -> list[str]:
    """Clients send an empty string to mean no stop string."""
    return [text for text in ([stop] if isinstance(stop, str) else stop or ()) if text]


def _open_if_tolerant(schema: dict[str, Any], body: type[Any]) -> None:
    """Have the OpenAPI document allow the unknown fields that a tolerant body ignores."""
    if body.tolerant:
        schema.pop("additionalProperties", None)


class Body(BaseModel):
    """A JSON object in a request. Only types are checked here: the frontend checks ranges and limits."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=_open_if_tolerant,
    )

    null_has_meaning: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[dict[str, str]] = {}  # field -> what to do instead
    # Names that have no effect, whether declared as fields or not. `ignored` lists those that came.
    hints: ClassVar[frozenset[str]] = frozenset()
    # Ignore any other name too, unless it is unsupported or close to one of the fields.
    tolerant: ClassVar[bool] = False

    # A slot, since pydantic's private attributes double the time that each block of a conversation takes.
    __slots__ = ("_ignored",)
    if TYPE_CHECKING:
        _ignored: list[str]

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        ignored: dict[str, None] = {}
        try:
            body = cls.model_validate(document, context=ignored)
        except ValidationError as error:
            raise _refusal(error.errors(include_input=False, include_url=False)[0]) from None
        body._ignored = list(ignored)
        return body

    @property
    def ignored(self) -> list[str]:
        """The names without effect, at any depth of a body that `parse` made."""
        return self._ignored

    @classmethod
    @cache
    def wire_names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            raise PydanticCustomError("object_type", "Input should be an object")
        given = {
            key: value for key, value in data.items() if value is not None or key in cls.null_has_meaning
        }
        if cls.model_config["extra"] == "forbid":
            known, ignored = cls.wire_names(), {} if info.context is None else info.context
            for key in [key for key in given if key not in known or key in cls.hints]:
                if key not in cls.hints and (why := cls._objection(key[:64], len(ignored))):
                    raise PydanticCustomError("unknown_field", "{why}", {"why": why, "key": key[:64]})
                ignored[key] = None
                if key not in known:
                    del given[key]
        return given

    @classmethod
    def _objection(cls, key: str, ignored: int) -> str | None:
        """Why an unknown field is refused, or None if it may be ignored."""
        if key in cls.unsupported:
            return f"is not supported. {cls.unsupported[key]}"
        if nearest := get_close_matches(key.lower(), cls.wire_names(), 1, 0.8 if cls.tolerant else 0.7):
            return f"is not a known field. Did you mean '{nearest[0]}'?"
        if not cls.tolerant:
            return "is not a known field. Leave it out."
        if ignored >= _MOST_IGNORED:
            return f"is not a known field, and {_MOST_IGNORED} others are being ignored. Leave them out."
        return None


class LenientBody(Body):
    """A body whose protocol ignores the keys that it does not know."""

    model_config = ConfigDict(extra="ignore")

    def as_dict(self) -> dict[str, Any]:
        """What `dict(self)` gives, in a tenth of the time."""
        return vars(self) | (self.model_extra or {})


def _refusal(error: ErrorDetails) -> InvalidRequest:
    steps = [*error["loc"], error["ctx"]["key"]] if error["type"] == "unknown_field" else error["loc"]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps)
    field = path.removeprefix(".").removesuffix(".[key]")
    if error["type"] == "missing":
        return InvalidRequest(f"'{field}' is required.", field)
    if error["type"] == "unknown_field":
        return InvalidRequest(f"'{field}' {error['msg']}", field)
    if error["msg"].startswith("Input "):
        return InvalidRequest(f"'{field}' {error['msg'].removeprefix('Input ')}.", field)
    return InvalidRequest(f"'{field}' is not valid. {error['msg']}.", field)
