"""The bot's settings, which come from `COMPILE_TRIAGE_*` environment variables."""

import re
from datetime import time
from urllib.parse import urlsplit

from pydantic import Field, HttpUrl, PositiveFloat, PositiveInt, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from bot.github.events import REPOSITORY_NAME
from bot.writing.labels import ProfileName
from workers.link import LinkSettings
from workers.settings import Settings


def public_address(text: str) -> str:
    """Return the bot's URL with `https://` if it lacks a scheme, and no `/webhook`, or raise ValueError."""
    address = HttpUrl(text.strip() if "://" in text else f"https://{text.strip()}")
    return str(address).rstrip("/").removesuffix("/webhook")


def repository_named(text: str) -> str | None:
    """Return `owner/repo` from that name or from the repository's URL, or None if the text is neither."""
    match = re.fullmatch(
        rf"(?:(?:https?://)?[\w-]+[.:][\w.:-]+/)?({REPOSITORY_NAME})(?:/issues)?/?", text.strip()
    )
    return match[1].removesuffix(".git") if match else None


def account_named(text: str) -> str | None:
    """Return a user's or organisation's login from `name`, `@name` or one of its pages' URLs, or None."""
    site = r"(?:https?://[^/]+/|[\w-]+[.:][\w.:-]+/)(?:orgs/|organizations/)?"
    match = re.fullmatch(rf"@?([\w-]+)/?|{site}([\w-]+)(?:[/?#].*)?", text.strip(), re.ASCII | re.IGNORECASE)
    return match and (match[1] or match[2])


def _owners_in(text: str) -> set[str]:
    return set(text.lower().replace(",", " ").replace("@", " ").split())


class GitHubSettings(Settings):
    github_url: str = "https://api.github.com"

    @field_validator("github_url")
    @classmethod
    def _base_address(cls, url: str) -> str:
        try:
            HttpUrl(url)
        except ValueError:
            raise PydanticCustomError("url", "it is not an http or https address") from None
        return url.rstrip("/")

    @property
    def github_site(self) -> str:
        """The base URL of GitHub's website, as opposed to its API."""
        api = urlsplit(self.github_url)
        return f"{api.scheme}://{api.netloc.removeprefix('api.')}"


class LabelSettings(Settings):
    labels: ProfileName = "neutral"


class StoreSettings(LinkSettings):
    """The settings that the operator's commands need: the database and the limits, but not the App's key."""

    database_url: str | None = Field(default=None, repr=False)
    lease_seconds: PositiveFloat = 60
    retry_seconds: PositiveFloat = 10
    author_quota: PositiveInt = 20
    repository_quota: PositiveInt = 200
    # These stay below GitHub's limits of 80 writes a minute and 500 an hour.
    writes_per_minute: PositiveInt = 70
    writes_per_hour: PositiveInt = 450


class ServerSettings(StoreSettings, GitHubSettings, LabelSettings):
    """All the settings of the running bot, including the App's credentials."""

    webhook_secret: str = Field(min_length=1, repr=False)
    app_id: str = Field(pattern=r"^([0-9]+|Iv[0-9A-Za-z.]+)$")  # GitHub also accepts the App's client id
    private_key: str = Field(repr=False)
    owners: str = ""
    max_attempts: PositiveInt = 5
    keep_logs_days: float = Field(default=30, gt=0, le=36500)
    sweep_hour: time | None = time(3)  # in UTC
    sweep_minutes: float = Field(default=240, gt=0, le=7 * 24 * 60)
    sweep_tracker: str | None = None
    public_url: str | None = None
    operator_token: str | None = Field(default=None, min_length=16, repr=False)

    @field_validator("sweep_hour", mode="before")
    @classmethod
    def _time_of_day(cls, given: object) -> time | None:
        text = str(given).strip().lower()
        if text in ("off", "never", "none"):
            return None
        match = re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d)(?::00)?)? ?(?:utc|z)?", text)
        if not match:
            raise PydanticCustomError("hour", "it is an hour in UTC, such as 3 or 22:30, or else off")
        return time(int(match[1]), int(match[2] or 0))

    @field_validator("sweep_tracker")
    @classmethod
    def _served_repository(cls, text: str | None, others: ValidationInfo) -> str | None:
        if text is None:
            return None
        name = repository_named(text)
        if not name:
            raise PydanticCustomError("repository", "it is neither a repository's URL nor owner/repo")
        if name.partition("/")[0].lower() not in _owners_in(others.data.get("owners", "")):
            raise PydanticCustomError("repository", "its owner is not among the OWNERS served")
        return name

    @field_validator("public_url")
    @classmethod
    def _pages_address(cls, text: str | None) -> str | None:
        try:
            return text and public_address(text)
        except ValueError:
            raise PydanticCustomError("url", "it is not an http or https address") from None

    @field_validator("private_key")
    @classmethod
    def _rsa_key(cls, text: str) -> str:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        pem = text.replace("\\n", "\n")  # the key may have been pasted as one line
        try:
            key = load_pem_private_key(pem.encode(), password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, RSAPrivateKey):
            raise PydanticCustomError("pem", "it is not the text of the App's .pem file (an RSA private key)")
        return pem

    @property
    def served_owners(self) -> set[str]:
        return _owners_in(self.owners)

    def serves(self, repository: str) -> bool:
        return repository.partition("/")[0].lower() in self.served_owners

    def page_of(self, source: str) -> str | None:
        """Return the dashboard's URL for the issue `owner/repo#123`, or None if the bot has no public URL."""
        return self.public_url and f"{self.public_url}/issues/{source.replace('#', '/')}"

    @property
    def task_lease_seconds(self) -> float:
        """How long a control task holds its row before another may take over.

        The default is well above the 15 s timeout of a request to GitHub.
        """
        return 2 * self.lease_seconds
