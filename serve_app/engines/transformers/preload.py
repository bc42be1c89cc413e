"""Importing this imports torch and Transformers, so that a process can be forked with them."""

import os

from serve_app.engines import import_for_good

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # a fork cannot use a CUDA that has started
import_for_good(f"{__package__}.loading")
