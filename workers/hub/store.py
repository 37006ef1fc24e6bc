"""Keeps the models' files on disk, and gives every trial of a script the same ones."""

import fcntl
import hashlib
import logging
import shutil
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from repro_templates.models.paths import CONFIGS, WEIGHTS, folder_name
from workers.environments.cache_dir import GB, locked, make_folders, remove_unless_held
from workers.environments.downloads import DownloadError
from workers.errors import InfrastructureError
from workers.hub.client import OFF, HubClient, HubSettings, RefusedError, config_files, files_with_weights
from workers.hub.scripts import model_ids

log = logging.getLogger(__name__)

SECONDS = {CONFIGS: 60, WEIGHTS: 1800}
REFUSAL_SECONDS = 3600
# Strangers choose the ids and the scripts, so the least recently used make way.
MOST_KEPT = {CONFIGS: 200, WEIGHTS: 10}
MOST_RECORDS = 10_000
NO_FILES = ""  # in place of a digest


class LostFilesError(Exception):
    """A model's files, which earlier trials had, can't be had again. Others would be another experiment."""


@dataclass
class _Job:
    """What one job, follow-up or round of a sweep has settled. Files are known by their digest."""

    continues: bool = False
    gone_without: set[str] = field(default_factory=set)  # the models that the log has named
    by_record: dict[Path, str] = field(default_factory=dict)  # for each script and model
    by_model: dict[Path, str] = field(default_factory=dict)  # for scripts that are yet to come: edits
    held: dict[Path, str] = field(default_factory=dict)  # the folders that are safe from eviction
    locks: ExitStack = field(default_factory=ExitStack)


class Hub:
    def __init__(self, folder: Path, settings: HubSettings | None = None) -> None:
        self.folder = folder
        self.settings = settings or HubSettings.load()
        self._records = folder / "records"
        self._refused_until: dict[Path, float] = {}
        self._deciding = {place: threading.Lock() for place in (CONFIGS, WEIGHTS)}
        self._job = _Job()

    def begin(self, *, continues: bool) -> None:
        """Start a job. One that `continues` earlier work gives each script the files that it had then."""
        self.close()
        self._job = _Job(continues)

    def close(self) -> None:
        self._job.locks.close()

    def has_weights_for(self, script: str) -> bool:
        """Whether each of its models is allowed and can be had. Fetches them to find out."""
        models = model_ids(script)
        allowed = bool(models) and all(map(self.settings.allows, models))
        try:
            return allowed and all(self._provide(script, model, WEIGHTS) for model in models)
        except LostFilesError:
            return True  # it had them, and its trials say what became of them

    def mounts(self, script: str, *, weights: bool) -> dict[str, Path]:
        """By their paths in the sandbox. A model without files is left out. Raises LostFilesError."""
        place = WEIGHTS if weights else CONFIGS
        models = [model for model in model_ids(script) if not weights or self.settings.allows(model)]
        folders = (self._provide(script, model, place) for model in models)
        return {str(place / folder.name): folder for folder in folders if folder}

    def _provide(self, script: str, model: str, place: Path) -> Path | None:
        if self.settings.hub_url == OFF:
            if model not in self._job.gone_without:
                self._job.gone_without.add(model)
                log.info("Going on without the files of %s: the hub is switched off", model)
            return None
        target = self.folder / place.name / folder_name(model)
        try:
            with self._deciding[place]:
                digest = self._decide(script, model, place, target)
                if digest == NO_FILES:
                    return None
                if self._hold(model, place, target) != digest:
                    raise LostFilesError(
                        f"the files of {model} that earlier trials had are no longer to be had"
                    )
        except OSError as error:
            raise InfrastructureError(
                f"can't keep a model's files in {self.folder} ({error.strerror})"
            ) from None
        return target

    def _decide(self, script: str, model: str, place: Path, target: Path) -> str:
        """The digest of the files that this script gets."""
        job = self._job
        record = self._records / hashlib.sha256(ascii((script, model, place.name)).encode()).hexdigest()
        if record not in job.by_record:
            make_folders(self.folder, target.parent, self._records)
            if job.continues and record.exists():
                digest = record.read_text()
            elif target in job.by_model:
                digest = job.by_model[target]
            else:
                digest = self._hold(model, place, target)
            self._write(record, digest)
            job.by_record[record] = digest
            job.by_model.setdefault(target, digest)
        return job.by_record[record]

    def _write(self, record: Path, digest: str) -> None:
        with locked(self.folder / "records.lock", fcntl.LOCK_EX):
            draft = self.folder / "unfinished-record"
            draft.write_text(digest)
            draft.replace(record)
            for old in _by_last_use(self._records)[:-MOST_RECORDS]:
                old.unlink()

    def _hold(self, model: str, place: Path, target: Path) -> str:
        """The digest of the model's files, fetched if need be, and kept until the job ends."""
        job = self._job
        if target in job.held and target.exists():
            return job.held[target]
        with locked(self.folder / f"{place.name}.lock", fcntl.LOCK_EX):
            if not target.exists():
                self._fetch_unless_refused(model, place, target)
            if not target.exists():
                return NO_FILES
            job.locks.enter_context(locked(target, fcntl.LOCK_SH))
            target.touch()
        job.held[target] = _digest(target)
        return job.held[target]

    def _fetch_unless_refused(self, model: str, place: Path, target: Path) -> None:
        now = time.monotonic()
        if self._refused_until.get(target, now) > now:
            return
        unfinished = self.folder / f"unfinished-{place.name}"
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            self._fetch(model, place, unfinished)
            unfinished.rename(target)
            for folder in _by_last_use(target.parent)[: -MOST_KEPT[place]]:
                remove_unless_held(folder, folder, unfinished)
        except RefusedError as reason:
            log.info("No %s of %s: %s", place.name, model, reason)
            standing = {path: until for path, until in self._refused_until.items() if until > now}
            self._refused_until = standing | {target: now + REFUSAL_SECONDS}
        except DownloadError as reason:
            log.warning("Going on without the %s of %s: %s", place.name, model, reason)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _fetch(self, model: str, place: Path, folder: Path) -> None:
        client = HubClient(self.settings, model, SECONDS[place])
        sizes = client.sizes()
        if place == WEIGHTS:
            names = files_with_weights(sizes, self.settings.real_weights_gb * GB)
        else:
            names = config_files(sizes)
        folder.mkdir()
        for name in names:
            client.download(name, sizes[name], folder)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)


def _by_last_use(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)


def _digest(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
