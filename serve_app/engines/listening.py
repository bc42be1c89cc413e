"""Names that have moved to `core.engine`."""

from serve_app.core.engine import Engine as SubmittingEngine
from serve_app.core.engine import listen, relay

__all__ = ["SubmittingEngine", "listen", "relay"]
