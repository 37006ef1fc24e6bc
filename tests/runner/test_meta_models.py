"""A model on the meta device, called from a compiled function, on the oldest torch that the tests have."""

import pytest

pytestmark = pytest.mark.torch

SCRIPT = """
from repro_templates.models.context import StandInContext
from repro_templates.models.meta import full_size

class Scaled(nn.Module):
    def forward(self, x, options):
        return {"sample": x * 2, "rest": (x, None)}

model = full_size(StandInContext("meta", []), "net", Scaled, {})
compiled(lambda x: model(x, options={OPTION: 1.0}), fullgraph=True)(x)
"""


def test_dynamo_gets_through_the_moves_between_devices(observe):
    run = observe(SCRIPT.replace("OPTION", "'scale'"), torch="2.4.1").compiled
    assert (run.ended, run.graphs) == ("finished", 1)


def test_a_failure_on_a_line_of_ours_is_no_failure_of_the_compiler(observe):
    run = observe(SCRIPT.replace("OPTION", "3"), torch="2.4.1").compiled
    assert run.error.type == "NoStandInError"
