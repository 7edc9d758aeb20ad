"""What a server's counters have gained over its last few scrapes."""

from collections import defaultdict, deque
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

SECONDS = 5


class _Series(NamedTuple):
    name: str  # without the prefix
    model: str
    owner: str  # a replica or a gateway
    kind: str  # the value of its one other label, if it has any


class Window:
    def __init__(self) -> None:
        self._scrapes: deque[tuple[float, dict[_Series, float]]] = deque()
        self._gains: dict[tuple[str, str], dict[tuple[str, str], float]] = {}

    @property
    def seconds(self) -> float:
        return self._scrapes[-1][0] - self._scrapes[0][0] if self._scrapes else 0.0

    def add(self, exposition: str, now: float) -> None:
        """Raises ValueError if the text is not in Prometheus's format."""
        latest = _counters(exposition)
        self._scrapes.append((now, latest))
        while len(self._scrapes) > 2 and now - self._scrapes[1][0] >= SECONDS:
            self._scrapes.popleft()
        self._gains = {}
        # A replica that has just come counts from when it was first seen.
        for series, value in latest.items():
            first = next(scrape[series] for _, scrape in self._scrapes if series in scrape)
            self._gains.setdefault((series.name, series.model), {})[series.owner, series.kind] = max(value - first, 0)

    def gained(self, name: str, model: str, replica: str | None = None) -> defaultdict[str, float]:
        """By the value of the series' own label, or under "" if it has none. Without `replica`, for the model."""
        gains = defaultdict[str, float](float)
        for (owner, kind), gain in self._gains.get((name, model), {}).items():
            if replica in (None, owner):
                gains[kind] += gain
        return gains

    def total(self, name: str, model: str) -> float:
        return sum(self.gained(name, model).values())

    def percentile(self, histogram: str, model: str, rank: float) -> float | None:
        """The upper bound of the bucket that it falls in. None if nothing was observed."""
        buckets = self.gained(f"{histogram}_bucket", model)
        if not (count := buckets["+Inf"]):
            return None
        return min(float(bound) for bound, below in buckets.items() if below >= rank * count)


def _counters(exposition: str) -> dict[_Series, float]:
    found = {}
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples if family.type in ("counter", "histogram") else ():
            labels = dict(sample.labels)
            model, owner = labels.pop("model", ""), labels.pop("replica", "") or labels.pop("gateway", "")
            found[_Series(sample.name.removeprefix("degas_"), model, owner, "".join(labels.values()))] = sample.value
    return found
