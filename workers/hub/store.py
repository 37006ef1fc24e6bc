"""Keeps the models' files on disk, and says where a sandbox gets them."""

import fcntl
import logging
import shutil
import time
from pathlib import Path

from repro_templates.models.places import CONFIGS, WEIGHTS, folder_name
from workers.environments.disk import GB, locked
from workers.hub import selection
from workers.hub.client import Client, RefusedError, UnreachableError
from workers.hub.scripts import model_ids
from workers.hub.settings import OFF, HubSettings

log = logging.getLogger(__name__)

SECONDS = {CONFIGS: 60, WEIGHTS: 1800}
# Longer than an investigation, so that all its trials get the same model.
RETRY_SECONDS = 3600
# Strangers choose the ids, so the least recently used make way.
MOST_KEPT = {CONFIGS: 200, WEIGHTS: 10}


class Hub:
    def __init__(self, folder: Path, settings: HubSettings | None = None) -> None:
        self.folder = folder
        self.settings = settings or HubSettings.load()
        self.refused_until: dict[Path, float] = {}
        self.unreachable_until = 0.0

    def has_weights_for(self, script: str) -> bool:
        """Whether each of its models is allowed and can be had. Fetches them to find out."""
        models = model_ids(script)
        allowed = bool(models) and all(map(self.settings.allows, models))
        return allowed and all(self._provide(model, WEIGHTS) for model in models)

    def mounts(self, script: str, *, weights: bool) -> dict[str, Path]:
        """By their paths in the sandbox. A model that can't be had is left out."""
        place = WEIGHTS if weights else CONFIGS
        models = [model for model in model_ids(script) if not weights or self.settings.allows(model)]
        folders = (self._provide(model, place) for model in models)
        return {str(place / folder.name): folder for folder in folders if folder}

    def _provide(self, model: str, place: Path) -> Path | None:
        if self.settings.hub_url == OFF:
            return None
        target = self.folder / place.name / folder_name(model)
        try:
            if not target.exists():
                for folder in (self.folder, target.parent):
                    folder.mkdir(parents=True, exist_ok=True)
                    folder.chmod(0o755)  # whatever the umask, the sandbox's user has to enter
                with locked(self.folder / f"{place.name}.lock", fcntl.LOCK_EX):
                    self._fetch_unless_refused(model, place, target)
            if target.exists():
                target.touch()
                return target
        except OSError as error:
            log.warning("Can't keep %s in %s: %s", model, self.folder, error)
        return None

    def _fetch_unless_refused(self, model: str, place: Path, target: Path) -> None:
        now = time.monotonic()
        self.refused_until = {path: until for path, until in self.refused_until.items() if until > now}
        if target.exists() or target in self.refused_until or now < self.unreachable_until:
            return
        unfinished = self.folder / f"unfinished-{place.name}"
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            self._fetch(model, place, unfinished)
            unfinished.rename(target)
            by_last_use = sorted(target.parent.iterdir(), key=lambda folder: folder.stat().st_mtime)
            for folder in by_last_use[: -MOST_KEPT[place]]:
                shutil.rmtree(folder.rename(unfinished))
        except RefusedError as reason:
            log.info("No %s of %s: %s", place.name, model, reason)
            self.refused_until[target] = now + RETRY_SECONDS
        except UnreachableError as reason:
            log.info("The hub can't be reached: %s", reason)
            self.unreachable_until = now + RETRY_SECONDS
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _fetch(self, model: str, place: Path, folder: Path) -> None:
        client = Client(self.settings, model, SECONDS[place])
        sizes = client.sizes()
        if place == WEIGHTS:
            names = selection.with_weights(sizes, self.settings.real_weights_gb * GB)
        else:
            names = selection.configs(sizes)
        folder.mkdir()
        for name in names:
            client.download(name, sizes[name], folder)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
