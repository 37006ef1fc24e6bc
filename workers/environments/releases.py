"""Lists the releases on the runner's package indexes, and picks the build of torch for its device."""

import configparser
import logging
import math
import os
import re
import threading
import tomllib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from http import HTTPStatus
from operator import itemgetter
from pathlib import Path
from typing import Self

import requests
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version
from pypi_simple import (
    PYPI_SIMPLE_ENDPOINT,
    DistributionPackage,
    NoSuchProjectError,
    PyPISimple,
    UnsupportedContentTypeError,
)

from workers.environments.packages import OLDEST_TORCH, can_compile
from workers.errors import DownloadError, InfrastructureError, UnusableInputError, retried
from workers.sandbox.gpus import GpuSupport
from workers.settings import RunnerSettings

log = logging.getLogger(__name__)

PYTORCH_INDEX = "https://download.pytorch.org/whl"
# The CUDA version of PyTorch's stable build, which is the one on PyPI, from each torch release on.
STABLE_CUDA = {(2, 11): 130, (2, 8): 128, (2, 7): 126, (2, 5): 124, (2, 1): 121, (2, 0): 117}
PYTHONS = tuple(f"3.{minor}" for minor in range(8, 16))


@dataclass(frozen=True)
class Release:
    version: str
    date: datetime | None
    # The Pythons with a wheel for this machine. For torch, only those that Dynamo supports.
    pythons: frozenset[str]
    yanked: bool = False
    build: str | None = None  # the local label of PyTorch's own builds: cpu, cu126
    index_url: str | None = None
    own: bool = False  # it belongs to the local torch's interpreter, and is never installed
    wheels: frozenset[str] = frozenset()  # the Pythons with a wheel, even if Dynamo doesn't support them
    uploads: tuple[tuple[str, datetime], ...] = ()  # the time of the first wheel for each Python
    checksums: tuple[str, ...] = field(default=(), compare=False, repr=False)  # of its wheels
    is_candidate: bool = False  # a release candidate, whose wheels may still be replaced

    def date_for(self, python: str) -> datetime | None:
        """Return when the release got a wheel for this Python, which may be months after `date`."""
        return dict(self.uploads).get(python, self.date)

    @property
    def is_nightly(self) -> bool:
        return Version(self.version).is_devrelease


def configured_index() -> str:
    """Return the index URL from uv's settings, or else from pip's, which uv itself doesn't read."""
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        if os.environ.get(name):
            return os.environ[name]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for path in (user / "uv/uv.toml", Path("/etc/uv/uv.toml")):
        settings = tomllib.loads(path.read_text()) if os.access(path, os.R_OK) else {}
        urls = [index["url"] for index in settings.get("index", []) if index.get("default")]
        if url := next(iter(urls), settings.get("index-url")):
            return str(url)
    pip = configparser.RawConfigParser()
    pip.read(["/etc/xdg/pip/pip.conf", "/etc/pip.conf", Path.home() / ".pip/pip.conf", user / "pip/pip.conf"])
    pip.read(os.environ.get("PIP_CONFIG_FILE", []))
    return pip.get("global", "index-url", fallback=PYPI_SIMPLE_ENDPOINT)


class Index:
    timeout = 60

    def __init__(self, url: str) -> None:
        self.url = url
        self.has_answered = False

    def releases(self, package: str, *, with_candidates: bool = False) -> list[Release]:
        """Return each build of each release or nightly that has a wheel for this machine, oldest first."""
        wheels: dict[Version, list[tuple[DistributionPackage, set[str]]]] = defaultdict(list)
        tags = {python: _tags(python) for python in PYTHONS}
        for file in self._files(package):
            try:
                _, version, _, wheel_tags = parse_wheel_filename(file.filename)
                wanted = SpecifierSet(file.requires_python or "")
            except (InvalidWheelFilename, InvalidSpecifier):
                continue
            if (version.pre and not with_candidates) or (package == "torch" and version < OLDEST_TORCH):
                continue
            pythons = {p for p in PYTHONS if not tags[p].isdisjoint(wheel_tags) and f"{p}.99" in wanted}
            if pythons:
                wheels[version].append((file, pythons))
        return [_release(package, version, wheels[version], self.url) for version in sorted(wheels)]

    def _files(self, package: str) -> list[DistributionPackage]:
        try:
            return retried(f"the list of {package}'s releases", lambda: self._files_once(package))
        except DownloadError as error:
            raise InfrastructureError(
                f"the package index gave no list of {package}'s releases ({error}): "
                "check the network, or set COMPILE_TRIAGE_INDEX_URL"
            ) from None

    def _files_once(self, package: str) -> list[DistributionPackage]:
        try:
            with PyPISimple(self.url) as client:
                files = client.get_project_page(package, timeout=self.timeout).packages
        except NoSuchProjectError:
            return []
        except (requests.RequestException, UnsupportedContentTypeError, ValueError) as error:
            return self._after_failure(error)
        self.has_answered = True
        return files

    def _after_failure(self, error: Exception) -> list[DistributionPackage]:
        # Don't use the error's text, because it shows the URL with any password in it.
        status = _status_of(error)
        raise DownloadError(f"HTTP {status}" if status else type(error).__name__) from None


class PyTorchIndex(Index):
    """PyTorch's own index, which is used by default. A machine that can't reach it uses PyPI's builds.

    Its root lists all builds. Each is installed from its own subfolder, which has the matching torchvision.
    """

    timeout = 10

    def releases(self, package: str, *, with_candidates: bool = False) -> list[Release]:
        return [
            replace(release, index_url=f"{self.url}/{release.build}")
            for release in super().releases(package, with_candidates=with_candidates)
            if re.fullmatch(r"cpu|cu\d+", release.build or "")
        ]

    def _after_failure(self, error: Exception) -> list[DistributionPackage]:
        # An outage must not look like an index without nightlies, so retry it and then fail.
        status = _status_of(error)
        if self.has_answered or status >= 500 or status == HTTPStatus.TOO_MANY_REQUESTS:
            return super()._after_failure(error)
        log.info("%s can't be reached, so torch comes from the general index", self.url)
        return []


def _status_of(error: Exception) -> int:
    """Return the HTTP status that the index answered with, or 0 if no answer came."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code
    return 0


def _tags(python: str) -> frozenset[object]:
    version = Version(python).release
    return frozenset([*cpython_tags(version, [f"cp{version[0]}{version[1]}"]), *compatible_tags(version)])


def _release(
    package: str, version: Version, wheels: list[tuple[DistributionPackage, set[str]]], url: str
) -> Release:
    pythons = {python for _, supported in wheels for python in supported}
    dated = [(file.upload_time, supported) for file, supported in wheels if file.upload_time]
    uploads = {
        python: time
        for time, supported in sorted(dated, key=itemgetter(0), reverse=True)
        for python in supported
    }
    return Release(
        version.public,
        date=min(uploads.values(), default=None),
        uploads=tuple(sorted(uploads.items())),
        pythons=frozenset(p for p in pythons if package != "torch" or can_compile(version.base_version, p)),
        yanked=all(file.is_yanked for file, _ in wheels),
        build=version.local,
        index_url=url,
        wheels=frozenset(pythons),
        checksums=tuple(sorted(file.digests.get("sha256", file.url) for file, _ in wheels)),
    )


class AvailableReleases:
    """The releases on all configured indexes, with one build of each. They are cached until `refresh`."""

    def __init__(self, index: Index, torch_indexes: list[Index], nightly_index: Index | None) -> None:
        self.index = index
        self.torch_indexes = torch_indexes
        self.nightly_index = nightly_index
        self.lock = threading.RLock()
        self.listed: dict[str, list[Release]] = {}
        self.gpus: GpuSupport | None = None

    @classmethod
    def of(cls, settings: RunnerSettings) -> Self:
        """Use the configured indexes. PyTorch's own are defaults only if the general index is PyPI."""
        general = settings.index_url or configured_index()
        is_default = general.rstrip("/") == PYPI_SIMPLE_ENDPOINT.rstrip("/")

        def indexes(given: str | None, default: str) -> list[Index]:
            if given is None:
                return [PyTorchIndex(default)] if is_default else []
            return [Index(url) for url in given.split() if url != "-"]

        nightly = indexes(settings.nightly_index_url, f"{PYTORCH_INDEX}/nightly")
        return cls(
            Index(general), indexes(settings.torch_index_urls, PYTORCH_INDEX), next(iter(nightly), None)
        )

    def refresh(self, gpus: GpuSupport | None) -> None:
        """Forget the cached lists, and choose builds for these GPUs from now on, or for the CPU if None."""
        self.listed, self.gpus = {}, gpus

    def releases(self, package: str) -> list[Release]:
        with self.lock:
            if package not in self.listed:
                releases = [release for release in self.index.releases(package) if not release.is_nightly]
                self.listed[package] = self._with_builds(releases) if package == "torch" else releases
            return self.listed[package]

    def add_candidate(self, package: str, version: str, index_url: str | None) -> Release:
        """List a release candidate until the next `refresh`, and return the release before it.

        Raises UnusableInputError.
        """
        if index_url and package != "torch":
            raise UnusableInputError("only torch's candidates have an index of their own")
        indexes = [Index(index_url)] if index_url else [self.index]
        if package == "torch" and not index_url:
            has_defaults = any(isinstance(index, PyTorchIndex) for index in self.torch_indexes)
            indexes += [PyTorchIndex(f"{PYTORCH_INDEX}/test")] if has_defaults else self.torch_indexes
        offered = (each for index in indexes for each in index.releases(package, with_candidates=True))
        builds = [each for each in offered if Version(each.version) == Version(version)]
        listed = self.releases(package)
        candidates = [each for each in listed if Version(each.version) == Version(version)]
        if index_url or not candidates:  # otherwise it has been released already
            best = self._best_builds(builds) if package == "torch" else builds
            candidates = [replace(each, is_candidate=True) for each in best]
        earlier = [each for each in listed if Version(each.version) < Version(version)]
        later = [each for each in listed if Version(each.version) > Version(version)]
        before = [each for each in earlier if not each.yanked]
        if not (candidates and before):
            lacking = "no release before" if candidates else "no wheel of"
            raise UnusableInputError(f"the index has {lacking} {package} {version} for this machine")
        self.listed[package] = [*earlier, candidates[-1], *later]
        return before[-1]

    def nightlies(self) -> list[Release]:
        with self.lock:
            if "nightlies" not in self.listed:
                offered = self.nightly_index.releases("torch") if self.nightly_index else []
                dated = [
                    replace(release, date=nightly_date(release)) for release in offered if release.is_nightly
                ]
                self.listed["nightlies"] = self._best_builds(dated)
            return self.listed["nightlies"]

    def _with_builds(self, releases: list[Release]) -> list[Release]:
        """Replace the general index's torch releases with PyTorch's own builds, but keep their dates."""
        general = {release.version: release for release in releases}
        offered = [each for index in self.torch_indexes for each in index.releases("torch")]
        merged = self._best_builds(releases)
        for build in self._best_builds([each for each in offered if not each.is_nightly]):
            dated = general.get(build.version, build)
            merged.append(replace(build, date=dated.date, uploads=dated.uploads))
        return sorted_releases(merged)

    def _best_builds(self, releases: list[Release]) -> list[Release]:
        """Return one build of each version, oldest first.

        Without GPUs, the CPU build is preferred. With them, it is the build that they can run whose CUDA is
        nearest to PyTorch's stable one, and a version with no such build is left out.
        """
        if self.gpus is None:
            return sorted_releases(sorted(releases, key=lambda release: release.build == "cpu"))
        usable = [release for release in releases if release.build != "cpu" and _runs_on(release, self.gpus)]
        return sorted_releases(sorted(usable, key=_nearness_to_stable))


def _cuda(release: Release) -> int:
    """Return the CUDA version of a torch build as a number, such as 126 for CUDA 12.6."""
    if labelled := re.match(r"cu(\d+)", release.build or ""):
        return int(labelled[1])
    return _stable_cuda(release)


def _stable_cuda(release: Release) -> int:
    version = Version(release.version)
    return next(cuda for since, cuda in STABLE_CUDA.items() if version.release >= since)


def _nearness_to_stable(release: Release) -> tuple[bool, int]:
    """Return a sort key that is highest for the stable CUDA build, then for older ones, then for newer ones.

    A newer build is experimental. Its index may lack torchaudio, and PyPI's fails to import with it.
    """
    ahead = _cuda(release) - _stable_cuda(release)
    return ahead <= 0, -abs(ahead)


def _runs_on(release: Release, gpus: GpuSupport) -> bool:
    oldest, newest = _architectures(_cuda(release), Version(release.version).release[:2])
    # A driver runs every build up to its own major version of CUDA.
    return _cuda(release) // 10 <= gpus.cuda and all(oldest <= each <= newest for each in gpus.capabilities)


def _architectures(cuda: int, torch: tuple[int, ...]) -> tuple[float, float]:
    """Return the lowest and highest compute capability that a build supports, from PyTorch's RELEASE.md."""
    if cuda < 118:
        return 3.7, 8.9
    if cuda < 128:
        return 5.0, 9.0
    has_volta = cuda < 130 and (2, 8) <= torch <= (2, 10)
    return 7.0 if has_volta else 7.5, math.inf


def nightly_date(nightly: Release) -> datetime | None:
    """Return the date in a nightly's version, or else the release's upload date."""
    day = re.search(r"dev(\d{8})", nightly.version)
    return datetime.strptime(day[1], "%Y%m%d").replace(tzinfo=UTC) if day else nightly.date


def releases_between(releases: Iterable[Release], first: str, last: str) -> list[Release]:
    """Return the releases that are newer than `first` and older than `last`."""
    return [release for release in releases if Version(first) < Version(release.version) < Version(last)]


def sorted_releases(releases: Iterable[Release]) -> list[Release]:
    """Return the releases oldest first. Of two with the same version, keep the one that is given last."""
    by_version = {release.version: release for release in releases}
    return [by_version[version] for version in sorted(by_version, key=Version)]
