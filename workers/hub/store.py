"""Downloads and caches models' files from the operator's hub, so that a script's trials all get the same.

Only configs, vocabularies and safetensors are fetched, never code or pickles.
"""

import fcntl
import hashlib
import json
import logging
import re
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import requests
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, SecretStr, TypeAdapter, ValidationError

from repro_templates.models.context import CONFIGS, WEIGHTS, folder_name
from workers.environments.disk_cache import GB, locked, make_folders, remove_unless_held, write_atomically
from workers.errors import DownloadError, InfrastructureError, retried
from workers.hub.scripts import model_ids
from workers.settings import Settings

log = logging.getLogger(__name__)

OFF = "off"
# The seconds allowed to connect, and between two reads.
TIMEOUT = (5, 20)
RETRIED_STATUSES = (408, 429, *range(500, 600))
CHUNK_BYTES = 1 << 16
LISTING_BYTES = 4 * 10**6
# At most one folder deep, and no part begins with a dot.
PLAIN_PATH = re.compile(r"(\w[\w.-]{0,99}/)?\w[\w.-]{0,99}", re.ASCII)
MOST_CONFIGS = 40
CONFIG_BYTES = 10**6
CONFIG = re.compile(r"(.+/)?(model_index|config|(scheduler|preprocessor|processor|generation)_config)\.json")
VOCABULARY = re.compile(
    r"(.+/)?((tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|normalizer)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json))"
)
# This excludes variants such as model.fp16.safetensors, and single-file checkpoints of a whole pipeline.
WEIGHT_FILES = re.compile(r"(.+/)?(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
DOWNLOAD_SECONDS = {CONFIGS: 60, WEIGHTS: 1800}
REFUSAL_SECONDS = 3600
# Anyone can make us fetch a model, so the cache is capped, and the least recently used are evicted.
MOST_KEPT = {CONFIGS: 200, WEIGHTS: 10}
MOST_RECORDS = 10_000
NO_FILES = ""  # the digest of a model whose files couldn't be fetched


class HubSettings(Settings):
    hub_url: str = Field("https://huggingface.co", pattern=rf"^({OFF}|https?://\S+)$")
    hub_token: SecretStr | None = None
    real_weights: str = ""  # ids or patterns such as google/*, separated by spaces
    real_weights_gb: PositiveFloat = 2

    def allows(self, model: str) -> bool:
        """Return whether the operator allows this model's real weights to be downloaded."""
        return any(fnmatchcase(model.lower(), pattern) for pattern in self.real_weights.lower().split())


class RefusedError(Exception):
    """This model's files can't be fetched, and a retry would not help."""


class HubFile(BaseModel):
    type: str
    path: str
    size: NonNegativeInt = 0


class HubClient:
    """Fetches one model's files within a time limit. Raises RefusedError or DownloadError."""

    def __init__(self, settings: HubSettings, model: str, seconds: float) -> None:
        self.url = settings.hub_url.rstrip("/")
        self.model = model
        self.deadline = time.monotonic() + seconds
        # Send the token only for allowed models, or any issue could print a private model's config.
        self.token = settings.hub_token if settings.allows(model) else None

    def sizes(self) -> dict[str, int]:
        return retried(f"{self.model}'s list of files", self._sizes)

    def download(self, name: str, size: int, folder: Path) -> None:
        retried(f"{self.model}/{name}", lambda: self._download(name, size, folder))

    def _sizes(self) -> dict[str, int]:
        answer = b"".join(self._read(f"api/models/{self.model}/tree/main?recursive=true", LISTING_BYTES))
        try:
            files = TypeAdapter(list[HubFile]).validate_json(answer)
        except ValidationError:
            raise DownloadError("the hub's list of files is unreadable") from None
        return {
            file.path: file.size for file in files if file.type == "file" and PLAIN_PATH.fullmatch(file.path)
        }

    def _download(self, name: str, size: int, folder: Path) -> None:
        target = folder / name
        target.parent.mkdir(exist_ok=True)
        with target.open("wb") as file:
            file.writelines(self._read(f"{self.model}/resolve/main/{name}", size))
        if target.stat().st_size != size:
            raise DownloadError(f"{name} was cut short")
        if name.endswith(".json"):
            try:
                json.loads(target.read_bytes())
            except (ValueError, RecursionError):
                raise RefusedError(f"{name} is not JSON") from None

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # This hook is passed even without a token, so that requests doesn't take one from ~/.netrc.
        if self.token:
            request.headers["Authorization"] = f"Bearer {self.token.get_secret_value()}"
        return request

    def _read(self, path: str, most_bytes: int) -> Iterator[bytes]:
        try:
            with requests.get(
                f"{self.url}/{path}", auth=self._authorise, stream=True, timeout=TIMEOUT
            ) as response:
                if response.status_code in RETRIED_STATUSES:
                    raise DownloadError(f"the hub answered {response.status_code}")
                if response.status_code != requests.codes.ok:
                    raise RefusedError(f"the hub answered {response.status_code}")
                for chunk in response.iter_content(CHUNK_BYTES):
                    most_bytes -= len(chunk)
                    if most_bytes < 0:
                        raise RefusedError("the answer is too large")
                    if time.monotonic() > self.deadline:
                        raise DownloadError("the answer is too slow")
                    yield chunk
        except requests.RequestException as error:
            raise DownloadError(type(error).__name__) from None


def config_files(sizes: Mapping[str, int]) -> list[str]:
    names = [name for name, size in sizes.items() if CONFIG.fullmatch(name) and size <= CONFIG_BYTES]
    if not names:
        raise RefusedError("it has no config")
    return sorted(names, key=lambda name: "/" in name)[:MOST_CONFIGS]


def files_with_weights(sizes: Mapping[str, int], most_bytes: float) -> list[str]:
    if not any(map(WEIGHT_FILES.fullmatch, sizes)):
        raise RefusedError("it has no safetensors")
    names = config_files(sizes) + [
        name for name in sizes if WEIGHT_FILES.fullmatch(name) or VOCABULARY.fullmatch(name)
    ]
    if sum(sizes[name] for name in names) > most_bytes:
        raise RefusedError("it is over the size cap")
    return names


class LostFilesError(Exception):
    """The model files that earlier trials used are gone, so a new trial would not be comparable with them."""


@dataclass
class _JobState:
    """Which model files the current job, follow-up or sweep round uses. Files are identified by a digest."""

    continues: bool = False
    logged_models: set[str] = field(default_factory=set)  # those already logged as having no files
    # The digest for each pair of a script and a model.
    by_record: dict[Path, str] = field(default_factory=dict)
    # The digest that the job's later, edited scripts get too.
    by_model: dict[Path, str] = field(default_factory=dict)
    # The digests of the folders that are locked against eviction.
    held: dict[Path, str] = field(default_factory=dict)
    locks: ExitStack = field(default_factory=ExitStack)


class Hub:
    def __init__(self, folder: Path, settings: HubSettings | None = None) -> None:
        self.folder = folder
        self.settings = settings or HubSettings.load()
        self._records = folder / "records"
        self._refused_until: dict[Path, float] = {}
        self._locks = {place: threading.Lock() for place in (CONFIGS, WEIGHTS)}
        self._job = _JobState()

    def begin(self, *, continues: bool) -> None:
        """Release the last job's files, and start a job. If it `continues`, scripts get their old files."""
        self.close()
        self._job = _JobState(continues)

    def close(self) -> None:
        self._job.locks.close()

    def has_weights_for(self, script: str) -> bool:
        """Download real weights if the operator allows all the script's models. Return whether all came."""
        models = model_ids(script)
        allowed = bool(models) and all(map(self.settings.allows, models))
        try:
            return allowed and all(self._provide(script, model, WEIGHTS) for model in models)
        except LostFilesError:
            return True  # it had them earlier, and its trials will report the loss

    def mounts(self, script: str, *, weights: bool) -> dict[str, Path]:
        """Download the configs or `weights` of the script's models, and return their folders by inner path.

        A model whose files aren't allowed or can't be fetched is left out. Raises LostFilesError.
        """
        place = WEIGHTS if weights else CONFIGS
        models = [model for model in model_ids(script) if not weights or self.settings.allows(model)]
        folders = (self._provide(script, model, place) for model in models)
        return {str(place / folder.name): folder for folder in folders if folder}

    def _provide(self, script: str, model: str, place: Path) -> Path | None:
        """Return the folder of the model's configs or weights, as `place` says, or None if it has none."""
        if self.settings.hub_url == OFF:
            if model not in self._job.logged_models:
                self._job.logged_models.add(model)
                log.info("Going on without the files of %s: the hub is switched off", model)
            return None
        target = self.folder / place.name / folder_name(model)
        try:
            with self._locks[place]:
                digest = self._digest_for(script, model, place, target)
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

    def _digest_for(self, script: str, model: str, place: Path, target: Path) -> str:
        """Return the digest of the model files that this script must get, and record it for later jobs."""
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
            write_atomically(record, digest.encode())
            for old in _by_last_use(self._records)[:-MOST_RECORDS]:
                old.unlink()

    def _hold(self, model: str, place: Path, target: Path) -> str:
        """Fetch the model's files if needed, keep them for the job, and return their digest or NO_FILES."""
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
        """Fetch the files, and evict old models. A failure is only logged, and a refusal is remembered."""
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
            unexpired = {path: until for path, until in self._refused_until.items() if until > now}
            self._refused_until = unexpired | {target: now + REFUSAL_SECONDS}
        except DownloadError as reason:
            log.warning("Going on without the %s of %s: %s", place.name, model, reason)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _fetch(self, model: str, place: Path, folder: Path) -> None:
        client = HubClient(self.settings, model, DOWNLOAD_SECONDS[place])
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
