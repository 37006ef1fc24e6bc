import pytest

from bot.policy.sweeps import faults_among
from workers.schema.sweep import CheckResult, VersionResult

NIGHTLY = "2.7.0.dev20250101"


@pytest.mark.parametrize(
    ("version", "counts", "is_broken"),
    [
        (NIGHTLY, {"bad other": 5, "bad bad": 4}, True),
        (NIGHTLY, {"good bad": 5, "good good": 1, "bad bad": 50}, True),
        (NIGHTLY, {"good bad": 5, "good good": 5}, False),
        (NIGHTLY, {"good bad": 4}, False),
        (NIGHTLY, {"bad good": 50}, False),
        ("0.31.0+git.7.g0123456789ab", {"good other": 5}, True),
        ("2.7.0", {"good bad": 50}, False),
    ],
)
def test_a_version_is_broken_when_most_probes_go_worse_at_once(version, counts, is_broken):
    results = [
        CheckResult(
            sightings=[VersionResult(package="torch", version=version, before=before, outcome=outcome)]
        )
        for step, count in counts.items()
        for before, outcome in [step.split()] * count
    ]
    assert [fault.kind for fault in faults_among(results, results)] == ["broken"] * is_broken
    assert faults_among(results) == {}  # the same from issues' scripts, which anyone can write
