"""The configuration page, from the settings' own docstrings."""

import json
from collections.abc import Iterator
from inspect import cleandoc
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from serve_app.config.base import Section
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.config.variants import SHARED_WITH_VLLM

EXAMPLE = """\
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args: # what is served: a change is rolled out
      models:
        - model: Qwen/Qwen3-4B-Instruct-2507
          name: chat
          gpu: L4
          context_tokens: 32768
          vllm:
            gpu_memory_utilization: 0.9
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config: # how it is served: a change restarts nothing
          scaling:
            chat:
              min_replicas: 1
              max_replicas: 4
"""

_INTRODUCTION = f"""\
<!-- Made from serve_app/config by `python -m deploy.generate`. Edit the docstrings there. -->
# Configuration

A config is a plain Ray Serve config file. `forebay up FILE` runs it on this machine, `serve deploy FILE`
sends it to a cluster, and `forebay check FILE` finds its mistakes with no GPU and no network.
[`forebay plan`](gpus.md) writes one for a model and a GPU type.

```yaml
{EXAMPLE}```

An unknown key is an error, and an empty value means the default. `Gateway` is the only deployment that a
config may list, with `num_replicas`, [`autoscaling_config`](fleet.md#gateways), `user_config` and
`ray_actor_options`. Under a model's `vllm` block,
{", ".join(f"`{theirs}`" for theirs, ours in SHARED_WITH_VLLM.items() if theirs != ours)} are other names for
{", ".join(f"`{ours}`" for theirs, ours in SHARED_WITH_VLLM.items() if theirs != ours)}.

Ray logs configs, so secrets come from [environment variables](environment.md).
"""

_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "true or false", list: "list", dict: "map"}
_BOUNDS = {"gt": ">", "ge": "≥", "le": "≤"}


def render() -> str:
    return "\n".join([_INTRODUCTION, *_tables("args", Settings), *_tables("user_config", LiveSettings)])


def _tables(path: str, section: type[Section]) -> Iterator[str]:
    rows, blocks = [], []
    for name, field in section.model_fields.items():
        if not field.description:
            raise ValueError(f"{section.__name__}.{name} needs a docstring.")
        meaning = " ".join(field.description.split())
        if block := _block(f"{path}.{name}", field.annotation):
            blocks.append(block)
            anchor = "".join(char for char in block[0].lower() if char.isalnum() or char == "_")
            meaning = _summary(block[1]) if meaning.startswith("See ") else meaning
            rows.append(f"| [`{name}`](#{anchor}) | block | {_default(field)} | {meaning} |\n")
        else:
            rows.append(
                f"| `{name}` | {_type(field.annotation, field.metadata)} | {_default(field)} | {meaning} |\n"
            )
    heading = f"{'###' if '.' in path else '##'} `{path}`\n\n{_summary(section)}\n\n"
    yield heading + "| Key | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows)
    for block in blocks:
        yield from _tables(*block)


def _block(path: str, annotation: Any) -> tuple[str, type[Section]] | None:
    suffix = {list: "[]", dict: ".NAME"}.get(get_origin(annotation), "")
    inner = get_args(annotation)[-1] if suffix else annotation
    return (path + suffix, inner) if isinstance(inner, type) and issubclass(inner, Section) else None


def _summary(section: type[Section]) -> str:
    return " ".join(cleandoc(section.__doc__ or "").split())


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, Section) or field.default in (None, "", [], {}):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _type(annotation: Any, constraints: list[Any]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(_type(option, constraints) for option in arguments if option is not NoneType)
    if origin is Annotated:
        return _type(arguments[0], [*constraints, *arguments[1:]])
    if origin is Literal:
        return ", ".join(f"`{option}`" for option in arguments)
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return "block"
    bounds = [
        f"{sign} {getattr(constraint, name)}"
        for name, sign in _BOUNDS.items()
        for constraint in constraints
        if hasattr(constraint, name)
    ]
    return f"{_TYPE_NAMES[origin or annotation]} {', '.join(bounds)}".strip()
