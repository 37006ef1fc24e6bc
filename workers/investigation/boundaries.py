"""The two ends of the bad run, each confirmed, and followed into the nightlies where there are any."""

from dataclasses import dataclass

from packaging.version import Version

from workers.investigation.plan import Plan
from workers.investigation.search import Edge, bisect, find_edge
from workers.investigation.trials import Trials
from workers.messages import Outcome


@dataclass(frozen=True)
class Boundary:
    edge: Edge
    steady: bool  # whether both sides gave the same outcome again
    nights: Edge | None = None


@dataclass(frozen=True)
class Line:
    """The releases of one package, with all else held still."""

    plan: Plan
    python: str
    trials: Trials
    confirmations: int

    def start(self, version: str, repeat: int = 0) -> None:
        self.trials.start(self.plan.cell(version, self.python), repeat=repeat)

    def test(self, version: str, repeat: int = 0) -> Outcome:
        return self.trials.outcome(self.plan.cell(version, self.python), repeat=repeat)

    def boundary(self, start: str, outward: list[str]) -> Boundary:
        edge = find_edge(start, outward, self.test, self.start)
        if not edge.good:
            return Boundary(edge, steady=True)
        steady = self.repeats(edge.bad, edge.good)
        return Boundary(edge, steady, self._nights(edge.bad, edge.good) if steady and edge.sharp else None)

    def repeats(self, *versions: str) -> bool:
        runs = [(version, repeat + 1) for repeat in range(self.confirmations) for version in versions]
        for version, repeat in runs:
            self.start(version, repeat)
        return all(self.test(version) == self.test(version, repeat) for version, repeat in runs)

    def _nights(self, bad: str, good: str) -> Edge | None:
        older, newer = sorted([Version(bad), Version(good)])
        # A minor's nightlies sort before it, and after every release of the minor before.
        between = [each for each in self.plan.nightlies if older < Version(each) < newer]
        outward = between if Version(bad) == older else between[::-1]
        edge = bisect(bad, outward, self.test)
        # A release is cut from a branch, so only two nightlies are neighbours in time.
        nights = edge.good and Version(edge.bad).is_devrelease
        return edge if nights and edge.good and edge.sharp and self.repeats(edge.bad, edge.good) else None
