import pytest

from bot.writing.trace import why_no_trace
from workers.schema.triage import Cell, Findings


@pytest.mark.parametrize(
    ("status", "kind", "torch", "cause"),
    [
        ("not-reproduced", None, "2.6.0", "reproduced no failure"),
        ("reproduced", "hang", "2.6.0", "a hang"),
        ("reproduced", "error", "2.2.2", "torch 2.2.2 has no TORCH_TRACE"),
        ("reproduced", "error", "2.3.0.dev20240301+cpu", "over 600 kB"),
    ],
)
def test_a_missing_trace_is_explained(status, kind, torch, cause):
    baseline = Cell(python="3.11", device="cpu", packages={"torch": torch})
    assert cause in why_no_trace(Findings(status=status, kind=kind, baseline=baseline))
