"""The operator's model hub: settings, client, and which files are fetched (never code or a pickle)."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import requests
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, SecretStr, TypeAdapter, ValidationError

from workers.environments.downloads import DownloadError, retried
from workers.settings import Settings

OFF = "off"
# To connect, and between two reads.
TIMEOUT = (5, 20)
BUSY = (408, 429, *range(500, 600))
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
# Without variants such as model.fp16.safetensors, and without checkpoints of a whole pipeline.
WEIGHTS = re.compile(r"(.+/)?(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class HubSettings(Settings):
    hub_url: str = Field("https://huggingface.co", pattern=rf"^({OFF}|https?://\S+)$")
    hub_token: SecretStr | None = None
    real_weights: str = ""  # ids or patterns such as google/*, with spaces between
    real_weights_gb: PositiveFloat = 2

    def allows(self, model: str) -> bool:
        return any(fnmatchcase(model.lower(), pattern) for pattern in self.real_weights.lower().split())


class RefusedError(Exception):
    """This model can't be had; others may."""


class HubFile(BaseModel):
    type: str
    path: str
    size: NonNegativeInt = 0


class HubClient:
    """For one model, until a deadline. Raises RefusedError, or DownloadError after a few tries."""

    def __init__(self, settings: HubSettings, model: str, seconds: float) -> None:
        self.url = settings.hub_url.rstrip("/")
        self.model = model
        self.deadline = time.monotonic() + seconds
        # Or any issue could print the configs of the operator's private models.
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
        # Given even without a token, so that requests doesn't take one from ~/.netrc.
        if self.token:
            request.headers["Authorization"] = f"Bearer {self.token.get_secret_value()}"
        return request

    def _read(self, path: str, most_bytes: int) -> Iterator[bytes]:
        try:
            with requests.get(
                f"{self.url}/{path}", auth=self._authorise, stream=True, timeout=TIMEOUT
            ) as response:
                if response.status_code in BUSY:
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
    if not any(map(WEIGHTS.fullmatch, sizes)):
        raise RefusedError("it has no safetensors")
    names = config_files(sizes) + [
        name for name in sizes if WEIGHTS.fullmatch(name) or VOCABULARY.fullmatch(name)
    ]
    if sum(sizes[name] for name in names) > most_bytes:
        raise RefusedError("it is over the size cap")
    return names
