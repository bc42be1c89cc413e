"""Importing this imports both sides of vLLM, so that a worker and its engine core can be forked with them."""

from serve_app.engines import import_for_good
from serve_app.engines.vllm.environment import set_environment

set_environment()
import_for_good("vllm.v1.engine.core", "serve_app.engines.vllm.loading", "serve_app.engines.vllm.translate")
