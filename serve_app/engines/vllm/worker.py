"""The class that a user's own `worker_extension_cls` should subclass."""

from serve_app.engines.vllm.hooks.worker import InputEmbeddings

__all__ = ["InputEmbeddings"]
