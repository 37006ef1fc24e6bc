import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec

from bot.github.app import TOKEN_PERMISSIONS
from bot.github.events import EVENTS, INSTALLATION_EVENTS
from bot.settings import ServerSettings
from bot.store.database import open_database
from testkit.processes import ROOT
from testkit.samples import SECRET, pem
from workers.errors import InfrastructureError, UnusableInputError
from workers.link import LinkSettings, find_link, offer_link


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WEBHOOK_SECRET", ""),
        ("WEBHOOK_SECRET", "  "),
        ("APP_ID", ""),
        ("APP_ID", "my hunter2 app"),
        ("PRIVATE_KEY", ""),
        ("PRIVATE_KEY", "/keys/hunter2.pem"),
        pytest.param("PRIVATE_KEY", pem(ec.generate_private_key(ec.SECP256R1())), id="not-rsa"),
        ("GITHUB_URL", "localhost"),
        ("BROKER_URL", "hunter2"),
        ("DATABASE_URL", "hunter2"),
        ("DATABASE_URL", "sqlite://"),
        ("DATABASE_URL", "nosuch://user:hunter2@localhost/triage"),
        ("RUNNER_TOKEN", "hunter2"),
        ("AUTHOR_QUOTA", "0"),
        ("KEEP_LOGS_DAYS", "inf"),
        ("HOME", __file__),
    ],
)
def test_a_missing_or_broken_setting_is_named_in_one_line(configure, name, value):
    configure(**{name: value})
    with pytest.raises(UnusableInputError, match=f"^COMPILE_TRIAGE_{name}: [^\n]+$") as refusal:
        open_database(ServerSettings.load())
    assert "hunter2" not in str(refusal.value)


def test_a_key_pasted_on_one_line_is_understood(configure, app_key):
    configure(PRIVATE_KEY=pem(app_key).replace("\n", "\\n"))
    assert ServerSettings.load().private_key == pem(app_key)


def test_printed_settings_show_no_secret(configure):
    configure(BROKER_URL="redis://:hunter2@localhost", DATABASE_URL="hunter2", RUNNER_TOKEN="hunter2" * 3)
    printed = repr(ServerSettings.load())
    assert not any(secret in printed for secret in ("hunter2", SECRET, "PRIVATE KEY"))


def test_a_runner_in_the_bots_home_finds_a_token_that_lasts_until_it_is_deleted(configure):
    settings = LinkSettings.load()
    token = offer_link(settings, "http://127.0.0.1:1")
    assert offer_link(settings, "http://127.0.0.1:2") == token
    assert find_link(settings) == ("http://127.0.0.1:2", token)
    token_file = settings.home / "link/token"
    assert token_file.stat().st_mode & 0o077 == 0
    token_file.unlink()
    assert offer_link(settings, "http://127.0.0.1:2") != token


def test_a_runner_elsewhere_is_told_what_to_set(configure):
    with pytest.raises(InfrastructureError, match="COMPILE_TRIAGE_BOT_URL"):
        find_link(LinkSettings.load())
    configure(BOT_URL="http://127.0.0.1:1/", RUNNER_TOKEN="x" * 16)
    assert find_link(LinkSettings.load()) == ("http://127.0.0.1:1", "x" * 16)


def test_the_manifest_asks_for_what_the_tokens_use_and_no_more():
    manifest = yaml.safe_load((ROOT / "app.yml").read_text())
    assert manifest["default_permissions"] == TOKEN_PERMISSIONS | {"pull_requests": "write"}
    assert manifest["default_events"] == [each for each in EVENTS if each not in INSTALLATION_EVENTS]
