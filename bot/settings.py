"""The bot's settings."""

from pydantic import Field, HttpUrl, PositiveFloat, PositiveInt, field_validator
from pydantic_core import PydanticCustomError

from bot.writing.labels import ProfileName
from workers.link import LinkSettings
from workers.settings import Settings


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


class LabelSettings(Settings):
    labels: ProfileName = "neutral"


class ServerSettings(LinkSettings, GitHubSettings, LabelSettings):
    webhook_secret: str = Field(min_length=1, repr=False)
    app_id: str = Field(pattern=r"^([0-9]+|Iv[0-9A-Za-z.]+)$")  # GitHub takes the client id too
    private_key: str = Field(repr=False)
    owners: str = ""
    database_url: str | None = Field(default=None, repr=False)
    lease_seconds: PositiveFloat = 60
    retry_seconds: PositiveFloat = 10
    max_attempts: PositiveInt = 5

    @field_validator("private_key")
    @classmethod
    def _rsa_key(cls, text: str) -> str:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        pem = text.replace("\\n", "\n")  # as it is pasted where a variable takes one line only
        try:
            key = load_pem_private_key(pem.encode(), password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, RSAPrivateKey):
            raise PydanticCustomError("pem", "it is not the text of the App's .pem file (an RSA private key)")
        return pem

    @property
    def served_owners(self) -> set[str]:
        return set(self.owners.lower().replace(",", " ").split())
