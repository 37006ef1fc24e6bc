"""Runs inside the checkout of a released commit, with that release's own code and test kit.

Its one argument is a JSON list of steps. Each has a home, a database's URL, and what to do there.
"""

import gc
import json
import os
import sys
from pathlib import Path

from tests.server import conftest as kit
from tests.server.test_sweep import Index, swept, triaged

samples = kit.samples
KEY = samples.new_key()
DAMAGEABLE_TRACE = "UEsDBAAA+AKIA" + "Q" * 17 + "/A"


def operate(*arguments):
    result = kit.CliRunner().invoke(kit.app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def with_a_trace(job, on_progress, known):
    trial = samples.trial("2.3.1", "good")
    seen = samples.Observation(eager=trial.observation.eager, trace=DAMAGEABLE_TRACE)
    on_progress(samples.Progress(step="tracing", trial=trial.model_copy(update={"observation": seen})))
    return samples.investigate(job, on_progress, known)


def fill(github, url):
    bot = kit.Bot(
        kit.ServerSettings.load(), kit.connect(url), lambda app: kit.serve_in_thread(app)[1], github
    )
    operate("tokens", "add", "gpu-1")
    triaged(bot, index := Index("2.4.1+ 2.5.1x"))
    swept(bot, index, "2.6.0+")
    github.open_issue(title="torch.compile fails on naïve 模型")
    bot.work(with_a_trace)
    for command in ("/triage retract", "/triage rnu"):
        github.say(bot.triaged(), command)
    bot.triaged(samples.ERROR)
    github.private.add("Acme/secret")
    bot.triaged(repository="Acme/secret")
    bot.queued()
    github.open_issue()
    unread = github.outbox.pop()
    bot.http.post("/webhook", **samples.signed(unread.payload, unread.name, unread.guid))


def main():
    gc.disable()  # the process is short, and each collection would walk all that it has imported
    assert Path(sys.modules["bot"].__file__).is_relative_to(Path.cwd()), "this is not the release's code"
    for step in json.loads(sys.argv[1]):
        github = kit.GitHub(KEY)
        github.address = kit.serve_in_thread(github.app)[1]
        settings = kit.least_settings(Path(step["folder"]), KEY, github) | {"DATABASE_URL": step["url"]}
        os.environ.update({kit.PREFIX + name: str(value) for name, value in settings.items()})
        if step["command"] == ["fill"]:
            fill(github, step["url"])
        else:
            operate(*step["command"])
    gc.freeze()  # as would those at its exit


if __name__ == "__main__":
    main()
