"""A request's tools as plain functions, which is all that a chat template knows."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.api.http.conversation import function_tool
from serve_app.gateway.api.http.fields import FIRST_ERROR, Body, LenientBody, described_as
from serve_app.gateway.frontend.task import ToolChoice

# Clients such as Codex send these with every request, and work without them.
_IGNORED_TYPE = re.compile(r"web_search(_preview)?(_\d{4}_\d\d_\d\d)?|tool_search|image_generation")


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class PlainTool(Body):
    tolerant: ClassVar[bool] = True
    unsupported: ClassVar[dict[str, str]] = {"function": "Give 'name' and 'parameters' beside 'type'."}

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: CustomFormat | None = None
    """Of a custom tool's input. A regex is enforced, and a Lark grammar is only shown to the model."""


class ResponsesTool(PlainTool):
    tools: Annotated[list[PlainTool], FIRST_ERROR] = []
    """Of a namespace."""

    def echoed(self) -> dict[str, Any]:
        given = self.model_dump(exclude_unset=True)
        if self.type != "function":
            return given
        return {"type": "function", "description": None, "parameters": None, "strict": False} | given


class ToolByName(LenientBody):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolSubset(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolByName], FIRST_ERROR]


GivenChoice = Annotated[
    Literal["none", "auto", "required"] | ToolByName | ToolSubset,
    described_as('"none", "auto", "required", a function or custom tool by name, or allowed_tools of those'),
]


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


def choice_of(given: GivenChoice) -> ToolChoice:
    if isinstance(given, str):
        return ToolChoice(required=given == "required", names=[] if given == "none" else None)
    tools, mode = ([given], "required") if isinstance(given, ToolByName) else (given.tools, given.mode)
    return ToolChoice(
        required=mode == "required", names=[flat_name(one.name, one.namespace) for one in tools]
    )


def custom_input(arguments: str) -> str:
    """A custom tool takes free text, which the model writes as the one argument of a function."""
    try:
        values = list(msgspec.json.decode(arguments, type=dict[str, str]).values())
    except msgspec.DecodeError:
        return arguments
    return values[0] if len(values) == 1 else arguments


class Toolbox:
    """All the tools of a request and of its conversation."""

    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}  # by the name that the model sees
        self.ignored: list[str] = []
        self.functions: dict[str, dict[str, Any]] = {}

    def add(self, tools: Iterable[ResponsesTool], field: str, *, found: bool = False) -> None:
        """A tool replaces one of its name that an earlier call added.

        Tools that an earlier search `found` are history, so OpenAI's own among them are no reason to refuse.
        """
        names: set[str] = set()
        for index, tool in enumerate(tools):
            where = f"{field}[{index}]"
            if found and tool.type not in ("function", "custom", "namespace"):
                self.ignored.append(field)
            elif _IGNORED_TYPE.fullmatch(tool.type):
                self.ignored.append(f"tools.{tool.type}")
            elif tool.type != "namespace":
                self._add(tool, None, where, names)
            else:
                for place, member in enumerate(tool.tools):
                    self._add(member, tool, f"{where}.tools[{place}]", names)

    def _add(self, tool: PlainTool, namespace: ResponsesTool | None, where: str, names: set[str]) -> None:
        if tool.type not in ("function", "custom"):
            raise InvalidRequest(
                f"'{where}' is OpenAI's own tool '{tool.type[:64]}', which this server does not have. "
                "Use a function or a custom tool.",
                where,
            )
        if not tool.name:
            raise InvalidRequest(f"'{where}.name' is required.", f"{where}.name")
        callee = Callee(tool.name, namespace.name if namespace else None, tool.type == "custom")
        if (name := flat_name(callee.name, callee.namespace)) in names:
            raise InvalidRequest(f"'{where}' repeats the name '{name[:64]}'.", where)
        names.add(name)
        about = namespace.description if namespace and tool is namespace.tools[0] else None
        description = "\n\n".join(filter(None, (about, tool.description)))
        schema, strict = self._custom_schema(tool) if callee.custom else (tool.parameters, tool.strict)
        self.callees[name] = callee
        self.functions[name] = function_tool(name, description, schema, strict=strict)

    def _custom_schema(self, tool: PlainTool) -> tuple[dict[str, Any], bool]:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if (form := tool.format) and form.type == "grammar":
            if form.syntax == "regex":
                # A grammar takes anchors only at a pattern's ends.
                unanchored = re.sub(r"^\^|(?<!\\)\$$", "", form.definition)
                text["pattern"] = f"^(?:{unanchored})$"
            else:
                text["description"] += f" It must follow this Lark grammar:\n{form.definition}"
                self.ignored.append("tools.format")
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return schema | {"additionalProperties": False}, "pattern" in text
