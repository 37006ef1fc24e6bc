"""The releases that a runner can install, from all the indexes that it is set to."""

import re
import threading
from dataclasses import replace
from datetime import UTC, datetime

from packaging.version import Version

from workers.environments.index import Index, Release


class Offers:
    def __init__(self, index: Index, torch_indexes: list[Index], nightly_index: Index | None) -> None:
        self.index = index
        self.torch_indexes = torch_indexes
        self.nightly_index = nightly_index
        self.lock = threading.RLock()
        self.listed: dict[str, list[Release]] = {}
        self.cuda: int | None = None

    def refresh(self, cuda: int | None) -> None:
        """Forget the lists: a runner lives for months. `cuda` is the driver's major version, if any."""
        self.listed, self.cuda = {}, cuda

    def releases(self, package: str) -> list[Release]:
        with self.lock:
            if package not in self.listed:
                releases = [each for each in self.index.releases(package) if not each.is_nightly]
                self.listed[package] = self._with_builds(releases) if package == "torch" else releases
            return self.listed[package]

    def nightlies(self) -> list[Release]:
        with self.lock:
            if "nightlies" not in self.listed:
                offered = self.nightly_index.releases("torch") if self.nightly_index else []
                dated = [replace(each, date=_night(each)) for each in offered if each.is_nightly]
                self.listed["nightlies"] = self._best_builds(dated)
            return self.listed["nightlies"]

    def _with_builds(self, releases: list[Release]) -> list[Release]:
        """PyTorch's own build of a release replaces the general index's, which still gives the date."""
        dates = {release.version: release.date for release in releases}
        offered = [
            each for index in self.torch_indexes for each in index.releases("torch") if not each.is_nightly
        ]
        builds = [
            replace(each, date=dates.get(each.version, each.date)) for each in self._best_builds(offered)
        ]
        merged = {release.version: release for release in [*self._best_builds(releases), *builds]}
        return sorted(merged.values(), key=lambda release: Version(release.version))

    def _best_builds(self, releases: list[Release]) -> list[Release]:
        """Of each version: for a CPU the smallest build, for a GPU the newest that its driver can run."""
        if self.cuda is None:
            ranked = sorted(releases, key=lambda release: release.build == "cpu")
        else:
            usable = [each for each in releases if each.build != "cpu" and _cuda(each) // 10 <= self.cuda]
            ranked = sorted(usable, key=_cuda)
        best = {release.version: release for release in ranked}
        return sorted(best.values(), key=lambda release: Version(release.version))


def _cuda(release: Release) -> int:
    """126 for CUDA 12.6."""
    if labelled := re.match(r"cu(\d+)", release.build or ""):
        return int(labelled[1])
    # The general index's builds carry no label.
    version = Version(release.version)
    return 110 if version < Version("2.1") else 120 if version < Version("2.11") else 130


def _night(nightly: Release) -> datetime | None:
    day = re.search(r"dev(\d{8})", nightly.version)
    return datetime.strptime(day[1], "%Y%m%d").replace(tzinfo=UTC) if day else nightly.date
