"""The guided set-up, with the test in the place of the browser."""

import html
import json
import re
import subprocess

import pytest
import requests

from bot.settings import ServerSettings
from tests.server.deployment import environment
from tests.server.github_server import MANIFEST_CODE
from tests.server.processes import wait_until
from tests.server.samples import SECRET
from workers.errors import UnusableInputError


def test_setup_leads_from_the_manifest_to_settings_that_work(processes, github, tmp_path, monkeypatch):
    arguments = ["triage.example.com/webhook", "--org", "acme", "--port", "0"]
    setup = processes.start_command("setup", *arguments, env=environment({"GITHUB_URL": github.address}))
    address, state = wait_until(lambda: re.search(r"Open (\S+)/\?state=(\S+)", processes.log())).groups()
    page = requests.get(address, params={"state": state}).text
    assert f'action="{github.address}/organizations/acme/settings/apps/new?state={state}"' in page
    manifest = json.loads(html.unescape(re.search('name="manifest" value="(.*)"', page)[1]))
    assert manifest["hook_attributes"]["url"] == "https://triage.example.com/webhook"
    assert manifest["default_permissions"]["issues"] == "write"

    returns = [(MANIFEST_CODE, "forged"), ("expired", state), (MANIFEST_CODE, state)]
    answers = [
        requests.get(manifest["redirect_url"], {"code": code, "state": given}) for code, given in returns
    ]
    assert [answer.status_code for answer in answers] == [403, 502, 200]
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
    ]:
        with pytest.raises(UnusableInputError, match=cause):
            operate("setup", *arguments)
