"""Importing this imports vLLM's engine core, in four fifths of the usual time.

That import leaves millions of lasting objects, which the garbage collector would walk again and again.
"""

import gc
from contextlib import suppress

gc.disable()
try:
    with suppress(ImportError):  # if it matters, the start will meet it again
        import vllm.v1.engine.core  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
