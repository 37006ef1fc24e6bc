"""Tests `compile-triage setup`, with the test acting as the browser."""

import html
import json
import re
import resource
import shutil
import subprocess

import pytest
import requests

from bot.settings import ServerSettings, account_named
from testkit.deployment import environment
from testkit.github_server import MANIFEST_CODE
from testkit.processes import wait_until
from testkit.samples import SECRET
from workers.errors import UnusableInputError


def test_setup_leads_from_the_manifest_to_settings_that_work(processes, github, tmp_path, monkeypatch):
    arguments = ["triage.example.com/webhook", "--org", "https://github.com/orgs/acme/people", "--port", "0"]
    setup = processes.start_command("setup", *arguments, env=environment({"GITHUB_URL": github.address}))
    address, state = wait_until(lambda: re.search(r"Open (\S+)/\?state=(\S+)", processes.log())).groups()
    page = requests.get(address, params={"state": state}).text
    assert f'action="{github.address}/organizations/acme/settings/apps/new?state={state}"' in page
    manifest = json.loads(html.unescape(re.search('name="manifest" value="(.*)"', page)[1]))
    assert manifest["hook_attributes"]["url"] == "https://triage.example.com/webhook"
    assert manifest["default_permissions"]["issues"] == "write"

    returns = [(MANIFEST_CODE, "forged"), ("expired", state), (MANIFEST_CODE, state), (MANIFEST_CODE, state)]
    answers = [
        requests.get(manifest["redirect_url"], {"code": code, "state": given}) for code, given in returns
    ]
    assert [answer.status_code for answer in answers] == [403, 502, 200, 200]
    assert github.requests.count("convert_manifest") == 2
    assert requests.get(address, params={"state": state}).text == answers[-1].text
    assert "/installations/new" in answers[-1].text
    assert setup.wait(60) == 0
    assert SECRET not in processes.log()

    file, expected = tmp_path / "compile-triage.env", ServerSettings.load()
    assert file.stat().st_mode & 0o077 == 0
    shell = subprocess.run(["sh", "-c", f"set -a; . {file}; env"], env={}, capture_output=True, text=True)
    sourced = dict(line.split("=", 1) for line in shell.stdout.splitlines() if line.startswith("COMPILE"))
    for name, value in sourced.items():
        monkeypatch.setenv(name, value)
    saved = ServerSettings.load()
    assert (len(sourced), saved.served_owners) == (6, {"acme"})
    assert saved.public_url == "https://triage.example.com"
    assert (saved.private_key.strip(), saved.webhook_secret) == (expected.private_key.strip(), SECRET)


def test_setup_refuses_before_github_hands_out_a_key_that_it_could_not_keep(operate, tmp_path):
    for arguments, cause in [
        (["example.com", "--output", __file__], "exists"),
        (["example.com", "--output", tmp_path / "none/settings"], "can't write"),
        (["ftp://example.com", "--output", tmp_path / "settings"], "not an http"),
        (["example.com", "--output", tmp_path / "settings", "--org", "acme/models"], "organisation"),
    ]:
        with pytest.raises(UnusableInputError, match=cause):
            operate("setup", *arguments)


@pytest.mark.parametrize(
    "text",
    ["acme", " @acme", "github.com/acme/", "http://ghe.example:8080/organizations/acme/settings/apps?tab=1"],
)
def test_an_organisation_is_known_by_its_name_or_any_address(text):
    assert account_named(text) == "acme"


def start_setup(processes, github, tmp_path):
    """Start `setup`. Return the process, its output file, and a function that follows GitHub's redirect."""
    (output := tmp_path / "wanted/settings.env").parent.mkdir()
    variables = environment({"GITHUB_URL": github.address}) | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    setup = processes.start_command("setup", "example.com", "--port", "0", "--output", output, env=variables)
    address, state = wait_until(lambda: re.search(r"Open (\S+)/\?state=(\S+)", processes.log())).groups()
    return setup, output, lambda: requests.get(f"{address}/created", {"code": MANIFEST_CODE, "state": state})


@pytest.mark.parametrize("mishap", ["its folder goes", "another file takes its name"])
def test_a_key_whose_file_cannot_be_written_goes_to_a_spare_one(processes, github, tmp_path, mishap):
    _, output, come_back = start_setup(processes, github, tmp_path)
    if mishap == "its folder goes":
        shutil.rmtree(output.parent)
    else:
        output.write_text("another App's key")
    page = come_back().text
    [spare] = tmp_path.rglob("compile-triage-*.env")
    assert str(spare) in page and SECRET not in page
    assert "PRIVATE KEY" in spare.read_text() and spare.stat().st_mode & 0o077 == 0
    assert not output.exists() or output.read_text() == "another App's key"


def test_with_no_room_anywhere_the_page_shows_the_key_until_it_is_saved(processes, github, tmp_path):
    setup, output, come_back = start_setup(processes, github, tmp_path)
    _, most = usual = resource.prlimit(setup.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(setup.pid, resource.RLIMIT_FSIZE, (100, most))
    assert "PRIVATE KEY" in come_back().text
    assert list(tmp_path.rglob("*.env")) == []
    resource.prlimit(setup.pid, resource.RLIMIT_FSIZE, usual)
    assert "PRIVATE KEY" not in come_back().text
    assert "PRIVATE KEY" in output.read_text()


def test_an_app_without_a_webhook_secret_keeps_its_key(processes, github, tmp_path):
    _, output, come_back = start_setup(processes, github, tmp_path)
    app, status = github.convert_manifest(MANIFEST_CODE)
    github.faults_before["convert_manifest"].append((app | {"webhook_secret": None}, status))
    assert come_back().ok
    assert "PRIVATE KEY" in output.read_text()
