"""The cluster's counters. They must not fall, or Prometheus would count all that is left again.

A series keeps each process's part of it apart, as that process's own running total. Two copies merge by
taking the larger of each part, so a message may be lost or repeated, and the gateways' copies restore a new
controller's.
"""

from collections.abc import Container

from serve_app.metrics.recorder import Reading, Series

Parts = dict[str, Reading]
"""By origin, which names the process that counted. Never changed once made, so messages can share it."""
Totals = dict[Series, Parts]

_DEPARTED = ""  # the origin for all processes that are long gone


def total(parts: Parts) -> Reading:
    return tuple(map(sum, zip(*parts.values(), strict=True)))


def merged(one: Parts, other: Parts, alive: Container[str] = ()) -> Parts:
    earlier, later = sorted((one, other), key=lambda parts: parts.get(_DEPARTED, ()))
    # What only the earlier copy has, the later one may have among the departed.
    alike = earlier.get(_DEPARTED) == later.get(_DEPARTED)
    origins = [origin for origin in earlier | later if alike or origin in later or origin in alive]
    return {origin: max(one.get(origin, ()), other.get(origin, ())) for origin in origins}


def without(parts: Parts, origin: str) -> Parts:
    """The same total, with that origin among the departed."""
    gone = {each: parts[each] for each in (_DEPARTED, origin) if each in parts}
    return {each: part for each, part in parts.items() if each != origin} | {_DEPARTED: total(gone)}
