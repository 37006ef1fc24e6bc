"""What `scrub` keeps on disk, so that it can be stopped and resumed."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from bot.store.columns import DAY_SECONDS
from workers.schema.triage import Trial

M = TypeVar("M", bound=BaseModel)
KEPT_DAYS = 30

log = logging.getLogger(__name__)


class ScrubState:
    """Each file is named after all that its content depends on, so a stale one is never found."""

    def __init__(self, folder: Path, *, is_fresh: bool) -> None:
        self._folder = folder
        self._is_fresh = is_fresh
        self._seen: set[Path] = set()
        for path in folder.iterdir():
            if path.stat().st_mtime < time.time() - KEPT_DAYS * DAY_SECONDS:
                path.unlink(missing_ok=True)

    def kept(self, key: object, model: type[M]) -> M | None:
        path = self._path(key, model.__name__)
        try:
            return model.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:  # a power cut can leave a file empty
            log.warning("%s is damaged, so its work is done again", path)
            return None

    def remembered(self, key: object, model: type[M], make: Callable[[], M]) -> M:
        if (value := self.kept(key, model)) is None:
            value, path = make(), self._path(key, model.__name__)
            draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            self._write(draft, "w", value.model_dump_json())
            draft.replace(path)
            self._path(key, "trials").unlink(missing_ok=True)
        return value

    def trials(self, key: object) -> list[Trial]:
        path, found = self._path(key, "trials"), []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            try:
                found += [Trial.model_validate_json(line)] if line else []
            except ValidationError:
                log.info("A trial that was being written when the scrub was stopped is run again")
        return [trial for trial in found if not trial.observation.not_run]

    def add_trial(self, key: object, trial: Trial) -> None:
        self._write(self._path(key, "trials"), "a", f"\n{trial.model_dump_json()}")

    def _write(self, path: Path, mode: str, text: str) -> None:
        try:
            with path.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            error.filename = self._folder  # a failed write names no file
            raise

    def _path(self, key: object, kind: str) -> Path:
        path = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{kind}"
        if self._is_fresh and path not in self._seen:
            self._seen.add(path)
            path.unlink(missing_ok=True)
        return path
