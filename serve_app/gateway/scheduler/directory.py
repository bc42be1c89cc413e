"""One model's replicas, indexed so that choosing one costs the same in a fleet of any size."""

import math
from random import Random

from cachetools import LRUCache

from serve_app.core.adapters import AdapterCapacity
from serve_app.gateway.scheduler.placement import Placement
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.policy.prefixes import PrefixIndex, PrefixMemory
from serve_app.policy.ranking import Ranking
from serve_app.policy.session_traffic import SessionTraffic
from serve_app.policy.sessions import Sessions
from serve_app.protocol.messages import Report

_ROOM_STEPS = 4  # for each doubling of free KV cache, so that few reports change a replica's rank
_IMAGES = 16_384
_MOST_SHARED_TOKENS = 2**25  # that the gateway keeps track of, in about 30 MB
_NO_ADAPTERS = AdapterCapacity(frozenset(), frozenset(), 0, 0)


class Vacancies:
    """The offered replicas that have a slot for one class of work: live or preemptible."""

    def __init__(self, random: Random, *, preemptible: bool) -> None:
        self._preemptible = preemptible
        self.bits = 0
        # Of those, the ones that can start on a prompt now. Ties fall at random, or gateways would herd.
        self.by_load: Ranking[Placement] = Ranking(random)
        self.by_room: Ranking[Placement] = Ranking(random)
        self._filed: dict[Placement, tuple[int, float, bool]] = {}

    def file(self, placement: Placement) -> None:
        free = placement.free.for_preemptible() if self._preemptible else placement.free
        running, slots, kv_tokens, prefill_tokens = free[:4]
        if slots <= 0:
            self.discard(placement)
            return
        room = int(_ROOM_STEPS * math.log2(max(kv_tokens, 1))) if running else math.inf
        can_start = prefill_tokens > 0 or not running
        entry = running, room, can_start
        if (before := self._filed.get(placement)) == entry:
            return
        self._filed[placement] = entry
        if before is None:
            self.bits |= placement.bit
        if can_start:
            self.by_load.put(placement, (running,))
            self.by_room.put(placement, (-room,))
        else:
            self.by_load.discard(placement)
            self.by_room.discard(placement)

    def discard(self, placement: Placement) -> None:
        if self._filed.pop(placement, None) is not None:
            self.bits ^= placement.bit
            self.by_load.discard(placement)
            self.by_room.discard(placement)


class AdapterIndex:
    """Which replicas have each adapter."""

    def __init__(self) -> None:
        self._loaded: dict[str, int] = {}  # by digest
        self._running: dict[str, int] = {}
        self._with_slot = 0  # they can run one more adapter
        self.with_place = 0  # they can load one more without unloading another
        self._filed: dict[int, AdapterCapacity] = {}

    def file(self, bit: int, now: AdapterCapacity | None) -> None:
        """None forgets the replica."""
        before = self._filed.pop(bit, _NO_ADAPTERS)
        if now is not None:
            self._filed[bit] = now
        if (now := now or _NO_ADAPTERS) == before:
            return
        for index, changed in (
            (self._loaded, before.loaded ^ now.loaded),
            (self._running, before.running ^ now.running),
        ):
            for digest in changed:
                if bits := index.pop(digest, 0) ^ bit:
                    index[digest] = bits
        self._with_slot = self._with_slot & ~bit | bit * (now.free_slots > 0)
        self.with_place = self.with_place & ~bit | bit * (now.free_places > 0)

    def loaded(self, digest: str) -> int:
        return self._loaded.get(digest, 0)

    def able(self, digest: str) -> int:
        """Those that have a slot for it."""
        return self._with_slot | self._running.get(digest, 0)


class Directory:
    """A set of replicas is an int, in which each has a `bit`. Only its `Dispatcher` writes it."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.placements: dict[str, Placement] = {}
        self.offered: dict[str, Placement] = {}  # those that may be given work
        self.image_homes: LRUCache[str, str] = LRUCache(_IMAGES)  # by digest, the replica that last got it
        self.prefixes = PrefixIndex()
        self._shared: PrefixMemory | None = None  # the shared cache's prefixes, which outlive any replica
        self.sessions, self.traffic = Sessions(random), SessionTraffic()
        self.adapters = AdapterIndex()
        self._by_number: dict[int, Placement] = {}  # by the position of its bit
        self._bits = 0
        self._lowest: dict[int, int | None] = {}  # by bit, each offered replica's `lowest_priority`
        self._by_lowest: dict[int, int] = {}
        self._vacancies = {False: Vacancies(random, preemptible=False)}

    def add(self, report: Report) -> Placement:
        bit = ~self._bits & (self._bits + 1)  # the lowest that is free
        self._bits |= bit
        if (shared_tokens := min(report.capacity.shared_tokens, _MOST_SHARED_TOKENS)) and not self._shared:
            self._shared = PrefixMemory(PrefixIndex(), 1, shared_tokens)
        placement = Placement(report, bit, self.prefixes, self._shared if shared_tokens else None)
        self.placements[placement.id] = self._by_number[bit.bit_length() - 1] = placement
        self.sessions.add_replica(placement.id, placement.capacity)
        self.traffic.cache_tokens = placement.capacity.remembered_tokens
        return placement

    def forget(self, replica_id: str) -> None:
        self.offer(replica_id, False)
        placement = self.placements.pop(replica_id)
        placement.cached.clear()
        self.sessions.remove_replica(replica_id)
        self.adapters.file(placement.bit, None)
        self._bits ^= placement.bit
        del self._by_number[placement.bit.bit_length() - 1]

    def offer(self, replica_id: str, offered: bool) -> None:
        if offered == (replica_id in self.offered):
            return
        if offered:
            self.offered[replica_id] = placement = self.placements[replica_id]
            self.refile(placement)
        else:
            placement = self.offered.pop(replica_id)
            self._file_priority(placement.bit, None)
            for vacancies in self._vacancies.values():
                vacancies.discard(placement)

    def refile(self, placement: Placement) -> None:
        """Call whenever its free capacity has changed."""
        if placement.adapters:
            self.adapters.file(placement.bit, placement.adapters)
        if placement.id in self.offered:
            self._file_priority(placement.bit, placement.free.lowest_priority)
            for vacancies in self._vacancies.values():
                vacancies.file(placement)

    def vacancies_for(self, request: RequestState) -> Vacancies:
        # Most models never see preemptible work, and do not pay for it.
        if (preemptible := request.preemptible) not in self._vacancies:
            self._vacancies[preemptible] = Vacancies(self.random, preemptible=preemptible)
            for placement in self.offered.values():
                self._vacancies[preemptible].file(placement)
        return self._vacancies[preemptible]

    def below(self, priority: int) -> int:
        """The offered replicas where something would make way for this priority."""
        return sum(bits for lowest, bits in self._by_lowest.items() if lowest < priority)

    def some_of(self, bits: int, count: int) -> list[Placement]:
        found = []
        for _ in range(min(count, bits.bit_count())):
            found.append(placement := self.one_of(bits))
            bits ^= placement.bit
        return found

    def one_of(self, bits: int) -> Placement:
        """Any replica of a set that is not empty."""
        skipped = int(self.random.random() * bits.bit_length())
        rest = bits >> skipped
        return self._by_number[skipped + (rest & -rest).bit_length() - 1]

    def _file_priority(self, bit: int, lowest: int | None) -> None:
        if (before := self._lowest.get(bit)) != lowest:
            self._lowest[bit] = lowest
            for priority in (before, lowest):
                if priority is not None and (bits := self._by_lowest.pop(priority, 0) ^ bit):
                    self._by_lowest[priority] = bits
