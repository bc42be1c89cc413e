"""The engines. Each is imported only when it is chosen, and its library only when it starts.

Runs in the worker. May import `models`, `config` and `core`. Only it imports torch and vLLM.
"""

import gc
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from serve_app.config.gpus import GpuType
from serve_app.config.model import ModelSettings
from serve_app.core.engine import Engine
from serve_app.core.errors import StartFailed
from serve_app.core.gpus import Grant


def import_for_good(*modules: str) -> None:
    """In four fifths of the usual time: the garbage collector would walk their objects again and again."""
    gc.disable()
    try:
        with suppress(ImportError):  # if it matters, the start will meet it again
            for module in modules:
                import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def prepare_process(model: ModelSettings) -> None:
    """Call it first in a worker's process, before that has an event loop or a second thread."""
    if name := model.spec.prepare:
        _named(name)(model)


def create_engine(model: ModelSettings, grant: Grant = Engine.grant) -> Engine:
    """An engine for `model` that has not started yet. By default it has its GPUs to itself."""
    require_installed(model)
    engine: Engine = _named(model.spec.engine_class)(model)
    engine.grant = grant
    return engine


def require_installed(model: ModelSettings) -> None:
    """Raise `StartFailed`, naming the extra, unless the engine's libraries are there. Imports none."""
    for library in model.spec.libraries:
        if find_spec(library) is None:
            raise StartFailed(
                f"The {model.engine} engine needs the package '{library}', which is not installed. "
                f"In Forebay's folder, run: pip install '.[{model.engine}]'."
            )


def check_settings(model: ModelSettings, gpu: GpuType | None) -> list[str]:
    """Raise `ConfigError` for what the engine would refuse on such a GPU, and name the skipped checks."""
    return list(_named(name)(model, gpu)) if (name := model.spec.check_settings) else []


def check_memory(model: ModelSettings, memory_bytes: int) -> None:
    """Raise `StartFailed`, before any long download, if a host with so much memory is sure to run out."""
    if name := model.spec.check_memory:
        _named(name)(model, memory_bytes)


def _named(name: str) -> Any:
    return resolve_name(f"{__name__}.{name}")
