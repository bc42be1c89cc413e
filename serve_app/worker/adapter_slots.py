"""Which adapters a replica runs at once, and how one that waits gets its turn."""

from dataclasses import dataclass

from serve_app.worker.occupancy import Reservation

_CLAIM_BEATS = 6  # longer than a waiting gateway takes to ask again


@dataclass
class _Claim:
    digest: str
    leaving: str = ""  # the adapter that gets no new requests, so that its slot comes free
    beats_left: int = _CLAIM_BEATS


class AdapterSlots:
    """Popular adapters always have a request running, and would never give up a slot by themselves."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.users: dict[str, set[Reservation]] = {}  # by digest
        self._claims: dict[str, _Claim] = {}  # by gateway, oldest first

    def offer(self) -> tuple[frozenset[str], int]:
        """The adapters that have a slot for new requests, and the slots left for others."""
        running, free = set(self.users), self._slots - len(self.users)
        for claim in self._claims.values():
            if claim.digest in running or claim.digest in self.users:
                continue
            if free:
                running.add(claim.digest)
                free -= 1
            elif others := running.intersection(self.users):
                if claim.leaving not in others:
                    claim.leaving = min(others, key=self._busy)
                running.remove(claim.leaving)
        return frozenset(running), free

    def claim(self, gateway_id: str, digest: str) -> set[Reservation]:
        """Keep the next slot for the adapter. Returns the attempts that it waits for."""
        claim = self._claims.setdefault(gateway_id, _Claim(digest))
        claim.digest, claim.beats_left = digest, _CLAIM_BEATS
        return self.users.get(claim.leaving, set()) if digest not in self.offer()[0] else set()

    def add(self, digest: str, reservation: Reservation) -> None:
        self.users.setdefault(digest, set()).add(reservation)
        self._claims = {id: claim for id, claim in self._claims.items() if claim.digest != digest}

    def remove(self, digest: str, reservation: Reservation) -> None:
        self.users[digest].remove(reservation)
        if not self.users[digest]:
            del self.users[digest]

    def beat(self) -> None:
        for claim in self._claims.values():
            claim.beats_left -= 1
        self._claims = {id: claim for id, claim in self._claims.items() if claim.beats_left}

    def _busy(self, digest: str) -> tuple[int, str]:
        return sum(not reservation.need.preemptible for reservation in self.users[digest]), digest
