"""The engines. Each is imported only when it is chosen, and its library only when it starts."""

from importlib.util import find_spec

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Engine
from serve_app.core.errors import StartFailed

_LIBRARIES = {"vllm": ("vllm",), "transformers": ("transformers", "torch"), "simulated": ()}


def require_installed(engine: str) -> None:
    """Raise `StartFailed`, naming the extra, unless the engine's libraries are there. Imports none."""
    for library in _LIBRARIES[engine]:
        if find_spec(library) is None:
            raise StartFailed(
                f"The {engine} engine needs the package '{library}', which is not installed. "
                f"In Forebay's folder, run: pip install '.[{engine}]'."
            )


def create_engine(model: ModelSettings) -> Engine:
    """An engine for `model` that has not started yet."""
    require_installed(model.engine)
    if model.engine == "vllm":
        from serve_app.engines.vllm.engine import VllmEngine

        return VllmEngine(model)
    if model.engine == "transformers":
        from serve_app.engines.transformers.engine import TransformersEngine

        return TransformersEngine(model)
    from serve_app.engines.simulated import SimulatedEngine

    return SimulatedEngine(model)
