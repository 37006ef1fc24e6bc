import json
import threading
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from textwrap import dedent

import pytest

from workers.execution.runner import Runner
from workers.hub import Hub, HubSettings
from workers.schema.triage import Cell, Override
from workers.search.executor import Experiment
from workers.settings import RunnerSettings

RELEASES = {
    "torch": "2.6.0",
    "diffusers": "0.33.1",
    "transformers": "4.51.2",
    "accelerate": "1.6.0",
    "peft": "0.15.1",
}


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.models = {}
        self.claimed_sizes = {}
        self.requests = []
        self.faults = []  # how the next requests fail: None, "dropped", "cut short" or a status
        self.url = f"http://127.0.0.1:{self.server_port}"

    def answer(self, path):
        for model, files in self.models.items():
            if path == f"/api/models/{model}/tree/main?recursive=true":
                sizes = {name: len(content) for name, content in files.items()} | self.claimed_sizes
                return json.dumps([{"type": "file", "path": k, "size": v} for k, v in sizes.items()]).encode()
            if path.startswith(f"/{model}/resolve/main/"):
                return files.get(path.partition("/resolve/main/")[2])
        return None


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        body = self.server.answer(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "dropped":
            return
        self.send_response(fault if isinstance(fault, int) else 403 if body is None else 200)
        self.end_headers()
        self.wfile.write(body[:1] if fault == "cut short" else body or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub_server():
    with LoopbackHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def make_hub(hub_server, open_folder, monkeypatch):
    monkeypatch.setattr("workers.errors.PAUSES", (0, 0))
    return lambda **settings: Hub(open_folder / "hub", HubSettings(**{"hub_url": hub_server.url, **settings}))


@pytest.fixture(scope="package")
def observe():
    """Give a function that runs a script with the eager backend, which is enough to exercise Dynamo."""
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.check()
        python = next(each for each in ("3.11", "3.12", "3.10") if runner.interpreters.find(each))
        cell = Cell(python=python, device="cpu", packages=RELEASES)
        override = Override(arguments={"backend": "eager"})

        def observe(script, models="tiny", mounts=None):
            experiment = Experiment(dedent(script), {}, cell, override, ends_in_dynamo=True, models=models)
            with runner.environment(cell, print, inductor=False) as environment:
                mounted = replace(environment, mounts=environment.mounts | (mounts or {}))
                observation = runner.trials.run(experiment, mounted).observation
            assert observation.not_run is None, observation.problem
            return observation

        yield observe
