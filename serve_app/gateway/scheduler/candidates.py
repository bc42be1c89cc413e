"""The few replicas that a routing rule is shown for one request."""

from serve_app.gateway.scheduler.directory import Directory
from serve_app.gateway.scheduler.request_state import RequestState
from serve_app.policy.routing import Candidate, Candidates

_LIGHT_LOOKS, _ROOMY_LOOKS, _WARM_LOOKS, _ADAPTER_LOOKS = 3, 2, 3, 4
# Without a bound, one popular adapter or image would draw all traffic to one replica.
EXTRA_REQUESTS = 8


def candidates_for(request: RequestState, directory: Directory, known: Candidate | None) -> Candidates:
    """Only a few replicas are tried. One that is missed, though it fits, is `known` at its next report."""
    if adapter := request.work.adapter:
        return _AdapterCandidates(request, directory, known, adapter.digest)
    return _FleetCandidates(request, directory, known)


class FixedCandidates:
    """Exactly these replicas, given in random order."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self._candidates = candidates

    def lightest(self) -> Candidate | None:
        return min(self._candidates, key=lambda each: each.running, default=None)

    def readiest(self) -> Candidate | None:
        return self.lightest()

    def warm(self) -> list[Candidate]:
        warm = (each for each in self._candidates if each.cached_tokens)
        return sorted(warm, key=lambda each: -each.cached_tokens)

    def at_random(self, count: int) -> list[Candidate]:
        return self._candidates[:count]


class _FleetCandidates:
    def __init__(self, request: RequestState, directory: Directory, known: Candidate | None) -> None:
        self._directory, self._request, self._known = directory, request, known
        self._vacancies = directory.vacancies_for(request)

    def lightest(self) -> Candidate | None:
        vacancies = self._vacancies
        for ranking, looks in ((vacancies.by_load, _LIGHT_LOOKS), (vacancies.by_room, _ROOMY_LOOKS)):
            for place in range(min(looks, len(ranking))):
                if candidate := ranking[place].candidate(self._request):
                    return candidate
        return self._known

    def readiest(self) -> Candidate | None:
        """An engine that has no prefix cache still keeps the images that it has encoded."""
        directory, other = self._directory, self.lightest()
        for image in reversed(self._request.work.images):
            home = directory.offered.get(directory.image_homes.get(image.digest, ""))
            seen = home.candidate(self._request) if home and not home.capacity.prefix_cache else None
            if seen and (other is None or seen.running - other.running <= EXTRA_REQUESTS):
                return seen
        return other

    def warm(self) -> list[Candidate]:
        directory, request, untried = self._directory, self._request, self._vacancies.bits
        found, holders = [], 0
        for _ in range(_WARM_LOOKS):
            if not (holders := holders & untried or directory.prefixes.warmest(request.prefix_keys, untried)):
                break
            placement = directory.one_of(holders)
            untried ^= placement.bit
            if candidate := placement.candidate(request):
                found.append(candidate)
        return found

    def at_random(self, count: int) -> list[Candidate]:
        ranking = self._vacancies.by_load
        places = self._directory.random.sample(range(len(ranking)), min(count, len(ranking)))
        found = [candidate for place in places if (candidate := ranking[place].candidate(self._request))]
        return found or self._only_known()

    def _only_known(self) -> list[Candidate]:
        return [self._known] if self._known else []


class _AdapterCandidates(_FleetCandidates):
    def __init__(
        self, request: RequestState, directory: Directory, known: Candidate | None, digest: str
    ) -> None:
        super().__init__(request, directory, known)
        self._able = directory.adapters.able(digest) & self._vacancies.bits
        self._loaded = directory.adapters.loaded(digest) & self._able

    def lightest(self) -> Candidate | None:
        return (super().lightest() or self._lightest_of(self._able)) if self._able else self._known

    def readiest(self) -> Candidate | None:
        loaded, other = self._lightest_of(self._loaded), self.lightest()
        if loaded and (other is None or loaded.running - other.running <= EXTRA_REQUESTS):
            return loaded
        # Where there is a free place, loading pushes out no other adapter.
        roomy = self._lightest_of(self._able & ~self._loaded & self._directory.adapters.with_place)
        return roomy if roomy and other and roomy.running - other.running <= 2 else other

    def at_random(self, count: int) -> list[Candidate]:
        return self._some_of(self._able, count) or self._only_known()

    def _lightest_of(self, bits: int) -> Candidate | None:
        return min(self._some_of(bits, _ADAPTER_LOOKS), key=lambda candidate: candidate.running, default=None)

    def _some_of(self, bits: int, looks: int) -> list[Candidate]:
        some = self._directory.some_of(bits, looks)
        return [candidate for each in some if (candidate := each.candidate(self._request))]
