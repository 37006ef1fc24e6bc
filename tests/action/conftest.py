import os

import pytest
from flask import request

from bot.action import tracker
from bot.github.app import WORKFLOW_LOGIN
from testkit import github_server, github_shapes
from testkit.github_schema import check_exchange
from testkit.processes import serve_in_thread
from tests.action.local_steps import READ_TOKEN, WRITE_TOKEN, Steps
from workers.settings import PREFIX


@pytest.fixture
def workflow_github(monkeypatch):
    """A local GitHub that knows a workflow's two tokens, and writes as the workflow's account."""
    for module in (github_server, github_shapes):
        monkeypatch.setattr(module, "APP_LOGIN", WORKFLOW_LOGIN)
    github = github_server.GitHub(key=None)
    github.tokens = {token: {"issues": "write", "contents": "read"} for token in (READ_TOKEN, WRITE_TOKEN)}

    @github.app.before_request
    def only_read_with_the_read_token():
        if request.method != "GET" and request.headers["Authorization"].endswith(READ_TOKEN):
            github_server.refuse(403, "Resource not accessible by integration")

    server, github.address = serve_in_thread(github.app)
    yield github
    server.shutdown()
    for exchange in github.exchanges:
        check_exchange(exchange)


@pytest.fixture
def steps(workflow_github, tmp_path, monkeypatch):
    for name in os.environ:
        if name.startswith(("GITHUB_", "RUNNER_", PREFIX)):
            monkeypatch.delenv(name)
    monkeypatch.setattr(tracker, "RETRY_SECONDS", (0, 0))
    return Steps(workflow_github, tmp_path, monkeypatch)
