"""The numbers in a schema. llguidance reads each as a 64-bit float, and could then allow a wrong value."""

import math
from typing import Any

from serve_app.core.errors import InvalidRequest

_EXACT_UP_TO = 2**53
_SIDES = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
_NUDGE = 1e-6  # of the range


def unflag_bounds(node: dict[str, Any]) -> None:
    """Draft 4 writes an exclusive bound as a flag beside the inclusive one."""
    for inclusive, exclusive, _ in _SIDES:
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)


def tighten_numbers(node: dict[str, Any]) -> None:
    """Move the bounds of one subschema inwards where llguidance would overstep them."""
    for key in ("const", "enum"):
        _refuse_inexact(node.get(key), key)
    for inclusive, exclusive, inwards in _SIDES:
        for key in (inclusive, exclusive):
            if type(bound := node.get(key)) is int and _EXACT_UP_TO < abs(bound) < 2**1000:
                # Two steps: the first undoes the rounding to a float, the second that to its digits.
                far = inwards * math.inf
                node[key] = int(math.nextafter(math.nextafter(bound, far), far))
    low, high = (_tightest(node, *side) for side in _SIDES)
    if low is None or high is None or not 0 < high - low < 1:
        return
    # In a range narrower than 1, llguidance allows an exclusive bound that is a whole number.
    for (inclusive, exclusive, inwards), bound in zip(_SIDES, (low, high), strict=True):
        if node.get(exclusive) == bound == int(bound):
            node[inclusive] = bound + inwards * 10.0 ** math.floor(math.log10((high - low) * _NUDGE))


def _tightest(node: dict[str, Any], inclusive: str, exclusive: str, inwards: int) -> float | None:
    given = (node.get(key) for key in (inclusive, exclusive))
    bounds = [bound for bound in given if isinstance(bound, int | float) and abs(bound) <= _EXACT_UP_TO]
    return max(bounds, key=lambda bound: inwards * bound, default=None)


def _refuse_inexact(given: Any, key: str) -> None:
    pending = [given]
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _EXACT_UP_TO:
            raise InvalidRequest(
                f"'{key}' holds an integer beyond {_EXACT_UP_TO}, which cannot be enforced exactly. "
                "Make it a string.",
                "schema",
            )
