"""The bot stores a digest of each command and mistake that it has answered.

If a digest changed, old comments would be run or answered again. These are from release 0.1.0.
"""

import pytest

from bot.policy.commands import commands_by_digest

SCRIPT = "import torch\n\nprint(torch.compile(lambda x: x * 3)(torch.ones(2)))\n"


@pytest.mark.parametrize(
    ("comment", "digest"),
    [
        ("/triage run", "f69237836f408dc5"),
        ("/triage versions torch=2.5.1,2.6.0", "2cd1bb327c1e9267"),
        ("/triage versions default", "6e89f6f9ad4489c8"),
        ("/triage bisect diffusers", "1cadd080f027be28"),
        ("/triage device cuda", "6fd4cb38e830eeff"),
        ("/triage try dynamic=False", "90d49585cdcb386e"),
        ("/triage try #123", "7fcf295c81be67e3"),
        ("/triage minimize", "c4cbbfc5720de48c"),
        ("/triage mute", "54212f46952e98e8"),
        ("/triage rnu", "cb8dc0aa533e8736"),
        ("/triage mute now", "f651f0b8e28396dc"),
        ("/triage try", "9c5da030af02e3da"),
        ("/triage device gpu", "dd811143edde853c"),
        ("/triage versions", "b2c15c75fd5c70c5"),
        ("/triage run on cuda", "a9f65806d45fa87e"),
        ("@bot /triage run", "89561e531863cced"),
        (
            f"/triage try\n```python\n{SCRIPT}```",
            "2f2be8456d8163ce",
        ),
    ],
)
def test_digests_never_change(comment, digest):
    assert [found[:16] for found in commands_by_digest(comment)] == [digest]
