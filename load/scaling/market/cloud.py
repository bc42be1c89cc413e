"""What can be rented, and a cloud that hands machines out and takes them back."""

import csv
import itertools
import math
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from load.scaling.replica import Hardware
from load.trace import TraceError

BOOT_SHARE = 1 / 3  # of a replica's start-up, until its machine has joined the cluster


class Change(NamedTuple):
    at_s: float
    added: bool
    machine: str


@dataclass(frozen=True)
class Offer:
    """Machines of one GPU type at one price. Each holds one replica."""

    gpu: str
    spot: bool
    price: float  # an hour
    hardware: Hardware
    changes: tuple[Change, ...] | None = None  # None for as many as are wanted

    @property
    def name(self) -> str:
        return f"{self.gpu} {'spot' if self.spot else 'on demand'}"


def read_machines(path: Path) -> tuple[Change, ...]:
    """A line has milliseconds, `add` or `remove`, and a machine's name. There may be a header."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [(line, row) for line, row in enumerate(csv.reader(file), 1) if "".join(row).strip()]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise TraceError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    changes = []
    for line, row in rows:
        time, event, machine = [*(each.strip() for each in row), "", ""][:3]
        try:
            at_s = float(time) / 1000
        except ValueError:
            if line == rows[0][0] and machine and event.lower() not in ("add", "remove"):
                continue
            at_s = math.nan
        if not (0 <= at_s < math.inf and event.lower() in ("add", "remove") and machine):
            raise TraceError(f"{path}, line {line}: expected milliseconds, 'add' or 'remove', and a machine.")
        changes.append((line, Change(at_s, event.lower() == "add", machine)))
    if not changes:
        raise TraceError(f"{path} has no machines.")
    changes.sort(key=lambda each: each[1].at_s)
    up: set[str] = set()
    for line, (_, added, machine) in changes:
        if added == (machine in up):
            raise TraceError(
                f"{path}, line {line}: {machine} is {'there already' if added else 'not there'}."
            )
        up ^= {machine}
    return tuple(change for _, change in changes)


class Supplier:
    """Rents out one offer's machines, with no knowledge of which will go next."""

    def __init__(self, offer: Offer, notice_s: float) -> None:
        self.offer = offer
        self.booting: dict[str, float] = {}  # when each will have joined
        self._free: dict[str, None] = {}
        self._numbers = itertools.count()
        events: list[tuple[float, bool, str, float]] = []
        added_s: dict[str, tuple[float, str]] = {}
        for at_s, added, machine in offer.changes or ():
            if added:  # a name may come back, as another machine
                # Those that the trace begins with were there before it.
                added_s[machine] = at_s or -math.inf, f"{offer.name} {next(self._numbers)}"
            since_s, name = added_s[machine]
            events.append((since_s if added else max(at_s - notice_s, since_s), not added, name, at_s))
        self._events = deque(sorted(events, key=lambda event: event[:2]))

    def notices(self, now_s: float) -> dict[str, float]:
        """The rented machines that are given notice now, each with its deadline."""
        notices = {}
        while self._events and self._events[0][0] <= now_s:
            _, goes, machine, at_s = self._events.popleft()
            if not goes:
                self._free[machine] = None
            elif machine in self._free:
                del self._free[machine]
            elif self.booting.pop(machine, None) is None:
                notices[machine] = at_s
        return notices

    def keep_booting(self, count: int, now_s: float) -> list[str]:
        """Rent or give back machines until so many are on their way, and return those that have joined."""
        while len(self.booting) > max(count, 0):
            self.give_back(self.booting.popitem()[0])
        while len(self.booting) < count and (self._free or self.offer.changes is None):
            machine = next(iter(self._free), f"{self.offer.name} {next(self._numbers)}")
            self._free.pop(machine, None)
            self.booting[machine] = now_s + BOOT_SHARE * self.offer.hardware.startup_s
        joined = [machine for machine, at_s in self.booting.items() if at_s <= now_s]
        for machine in joined:
            del self.booting[machine]
        return joined

    def give_back(self, machine: str) -> None:
        self._free[machine] = None
