"""Vectors as bytes, in the number types and byte orders that vLLM offers."""

import sys
from collections.abc import Sequence
from typing import Literal

import ml_dtypes
import numpy as np

from serve_app.core.errors import InvalidRequest

NumberType = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
ByteOrder = Literal["native", "big", "little"]

_TYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}


def packed(vectors: Sequence[Sequence[float]], kind: NumberType, order: ByteOrder) -> list[bytes]:
    exact = np.array(vectors, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        rows = exact.astype(_TYPES[kind])
    if (np.isfinite(exact) & ~np.isfinite(rows)).any():
        raise InvalidRequest(
            f"A vector holds a number that is too large for {kind}. Ask for a wider 'embed_dtype'.",
            "embed_dtype",
        )
    if order not in ("native", sys.byteorder):
        rows = rows.view(f"u{rows.itemsize}").byteswap()
    return [row.tobytes() for row in rows]
