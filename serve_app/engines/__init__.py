"""The engines. Each is imported only when a replica needs it."""

from serve_app.config.model import ModelSettings
from serve_app.core.engine import Engine


def create_engine(model: ModelSettings) -> Engine:
    """Make the model's engine, not yet started."""
    from serve_app.engines.simulated import SimulatedEngine

    return SimulatedEngine(model)
