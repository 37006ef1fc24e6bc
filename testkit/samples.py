"""Issues, deliveries and a runner's results for the server's tests."""

import hmac
import json
import uuid

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from testkit.github_shapes import INSTALLATION_ID
from workers.follow_ups.steps import unanswered
from workers.schema.observation import Observation, Run
from workers.schema.triage import Cell, Findings, Progress, Trial, TryResult

SECRET = "webhook-sécret"
REPOSITORY = "Acme/models"
TITLE = "torch.compile raises an error on a small function"
SCRIPT = "import torch\n\nf = torch.compile(lambda x: x + 1, fullgraph=True)\nprint(f(torch.ones(2)))\n"
ERROR = "```\ntorch._dynamo.exc.Unsupported: call_method add\n```\n\nPyTorch version: 2.5.1\n"
BODY = f"It fails under torch.compile:\n\n```python\n{SCRIPT}```\n\n{ERROR}"
WORD = "swordfish"  # which is private, or is taken back
WORDY_SCRIPT = SCRIPT.replace("print(", f"print('{WORD}', ")
WORDY_BODY = BODY.replace(SCRIPT, WORDY_SCRIPT)


def new_key(bits=1024):
    # Each loading of a key checks it, which for GitHub's 2048 bits would be a fifth of a test's time.
    return rsa.generate_private_key(public_exponent=65537, key_size=bits)


def pem(key):
    form = serialization.PrivateFormat.TraditionalOpenSSL  # as GitHub hands it out
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


def opened(repository=REPOSITORY, **issue):
    """The least of a payload, for tests that need no issue on GitHub."""
    user = {"login": "reporter", "type": "User"}
    return {
        "action": "opened",
        "issue": {"number": 1, "title": TITLE, "body": BODY, "user": user, **issue},
        "repository": {"full_name": repository},
        "installation": {"id": INSTALLATION_ID},
    }


def signed(payload, event="issues", guid=None, secret=SECRET):
    """The arguments of a POST, for Flask's client and for requests alike."""
    body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    headers = {
        "Content-Type": "application/json",
        "X-GitHub-Event": event,
        "X-GitHub-Delivery": guid or str(uuid.uuid4()),
        "X-Hub-Signature-256": "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest(),
    }
    return {"data": body, "headers": headers}


def fenced(script):
    return f"```python\n{script}```"


def trial(release, outcome, device="cpu"):
    seen = Observation(eager=Run(ended="finished", output=LOG))
    cell = Cell(python="3.11", device=device, packages={"torch": release})
    return Trial(**cell.model_dump(), outcome=outcome, seconds=1, observation=seen)


LOG = "what the script printed"
FIRST_BAD = "2.5.1"
VERDICT = f"Regression in torch {FIRST_BAD}"


def investigate(job, on_progress, known):
    """A quick runner, for which every script has failed since one release."""
    if not job.snippet:
        return Findings(status="needs-repro")
    releases = job.matrix.versions.get("torch", ["2.4.1", FIRST_BAD])
    good = [release for release in releases if release < FIRST_BAD]
    trials = [trial(each, "good" if each in good else "bad", job.matrix.device) for each in releases]
    for each in trials:
        if each not in known:
            on_progress(Progress(step=f"torch {each.packages['torch']}", trial=each))
    return Findings(
        status="reproduced",
        kind="error",
        package="torch",
        last_good=good[-1] if good else None,
        first_bad=releases[len(good)] if good else None,
        baseline=trials[-1].cell,
        releases=releases,
        script=job.snippet,
        answers=[TryResult(attempt=attempt, outcome="good") for attempt in job.attempts],
        trials=trials,
    )


def follow_up(asked, job, on_progress, known):
    return unanswered(asked.request, asked.so_far, "this runner is a quick one")
