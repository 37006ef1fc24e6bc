"""Issues, deliveries and a runner's results for the server's tests."""

import hmac
import json
import uuid

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.server.github_server import INSTALLATION_ID
from workers.messages import Cell, Findings, Progress, Trial
from workers.observation import Observation

SECRET = "webhook-sécret"
NUMBER = 7
TITLE = "torch.compile raises an error on a small function"
SCRIPT = "import torch\n\nf = torch.compile(lambda x: x + 1, fullgraph=True)\nprint(f(torch.ones(2)))\n"
ERROR = "```\ntorch._dynamo.exc.Unsupported: call_method add\n```\n\nPyTorch version: 2.5.1\n"
BODY = f"It fails under torch.compile:\n\n```python\n{SCRIPT}```\n\n{ERROR}"


def new_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def pem(key):
    form = serialization.PrivateFormat.TraditionalOpenSSL  # as GitHub hands it out
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


def opened(repository="Acme/models", **issue):
    user = {"login": "reporter", "type": "User"}
    return {
        "action": "opened",
        "issue": {"number": NUMBER, "title": TITLE, "body": BODY, "user": user, **issue},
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


def cell(release):
    return Cell(python="3.11", device="cpu", packages={"torch": release})


def trial(release, outcome):
    return Trial(**cell(release).model_dump(), outcome=outcome, seconds=1, observation=Observation())


TRIALS = [trial("2.5.1", "bad"), trial("2.4.1", "good")]
FINDINGS = Findings(
    status="reproduced",
    kind="error",
    package="torch",
    last_good="2.4.1",
    first_bad="2.5.1",
    baseline=cell("2.5.1"),
    releases=["2.4.1", "2.5.1"],
    script=SCRIPT,
    trials=TRIALS,
)
VERDICT = "Regression in torch 2.5.1"


def investigate(job, on_progress, known):
    for each in TRIALS[len(known) :]:
        on_progress(Progress(step=f"torch {each.packages['torch']}", trial=each))
    return FINDINGS
