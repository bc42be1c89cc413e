"""Names that have moved."""

from serve_app.config.gpus import GPU_TYPES

__all__ = ["GPU_TYPES"]
