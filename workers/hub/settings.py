"""What the operator lets a runner take from a model hub."""

from fnmatch import fnmatchcase

from pydantic import Field, PositiveFloat, SecretStr

from workers.settings import Settings

OFF = "off"


class HubSettings(Settings):
    hub_url: str = Field("https://huggingface.co", pattern=rf"^({OFF}|https?://\S+)$")
    hub_token: SecretStr | None = None
    real_weights: str = ""  # ids or patterns such as google/*, with spaces between
    real_weights_gb: PositiveFloat = 2

    def allows(self, model: str) -> bool:
        return any(fnmatchcase(model.lower(), pattern) for pattern in self.real_weights.lower().split())
