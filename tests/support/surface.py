"""Forebay's public names, one a line. `python -m tests.support.surface` updates the stored list."""

import asyncio
import re
from importlib import import_module

import typer
from prometheus_client.parser import text_string_to_metric_families

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import ForebayError
from tests.support.api import COMPLETIONS, open_api
from tests.support.programs import ROOT

STORED = ROOT / "tests" / "fast" / "public-surface.txt"
COMMANDS = {
    "forebay": "serve_app.cli.main",
    "load": "load.__main__",
    "load.bench": "load.bench.__main__",
    "load.scaling": "load.scaling.__main__",
}


def _fields(schema, definitions, path=""):
    """The path of each property of a JSON Schema."""
    if isinstance(schema, dict):
        schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
        for name, field in schema.get("properties", {}).items():
            yield f"{path}{name}"
            yield from _fields(field, definitions, f"{path}{name}.")
        for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
            yield from _fields(inner, definitions, path)


def _routes(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            yield from (f"{route} parameter {each['name']}" for each in operation.get("parameters", ()))
            for part, body in (
                ("takes", operation.get("requestBody", {})),
                ("gives", operation["responses"]["200"]),
            ):
                schema = body.get("content", {}).get("application/json", {}).get("schema")
                yield from (f"{route} {part} {field}" for field in _fields(schema, {}))


def _metrics(text):
    for family in text_string_to_metric_families(text):
        yield f"metric {family.name}"
        yield from (f"metric {family.name} {label}" for sample in family.samples for label in sample.labels)


def _flags(name, command):
    yield f"command {name}"
    yield from (
        f"command {name} {flag}" for each in command.params for flag in each.opts + each.secondary_opts
    )
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {inner_name}", inner)


def _error_codes(kind=ForebayError):
    yield f"error {kind.code}"
    for inner in kind.__subclasses__():
        if inner.__module__.startswith(("serve_app.core", "serve_app.gateway.api", "serve_app.gateway.jobs")):
            yield from _error_codes(inner)


def own_variables():
    source = "".join(path.read_text() for path in (ROOT / "serve_app").rglob("*.py"))
    return set(re.findall(r'"(FOREBAY_[A-Z_]+)"', source))


async def surface():
    async with open_api() as api:
        await COMPLETIONS.post(api)
        names = {*_routes(api.app.openapi()), *_metrics((await api.get("/metrics")).text), *_error_codes()}
    for name, module in COMMANDS.items():
        names.update(_flags(name, typer.main.get_command(import_module(module).app)))
    for block, section in (("args", Settings), ("user_config", LiveSettings)):
        schema = section.model_json_schema()
        names.update(f"setting {block}.{key}" for key in _fields(schema, schema["$defs"]))
    names.update(f"variable {name}" for name in own_variables())
    names.update(
        f"make {name}" for name in re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    )
    return names | {f"config {path.relative_to(ROOT)}" for path in ROOT.glob("configs/**/*.yaml")}


def stored():
    return set(STORED.read_text().splitlines())


def announced(line):
    """Whether the changelog has the line's name as code, alone or as the end of a path."""
    name = re.escape(re.split(r"[ .]", line)[-1])
    return re.search(rf"`([^`\n]*[ .])?{name}`", (ROOT / "CHANGELOG.md").read_text()) is not None


if __name__ == "__main__":
    kept = {line for line in stored() if not announced(line)}
    STORED.write_text("".join(f"{name}\n" for name in sorted(kept | asyncio.run(surface()))))
