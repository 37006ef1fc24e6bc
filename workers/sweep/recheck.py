"""Brings a reproduced issue's findings up to date with the versions that have come out since."""

from workers.investigation import workarounds
from workers.investigation.restoring import Repro, restore
from workers.investigation.trials import Ledger
from workers.messages import Findings, History, Job
from workers.sweep.following import Following
from workers.sweep.messages import Checked
from workers.sweep.night import Night
from workers.sweep.withdrawing import withdraw


def recheck(job: Job, findings: Findings, ledger: Ledger, night: Night) -> Checked:
    """The ledger must know the findings' trials."""
    repro = restore(job, findings, ledger, night)
    followed = [Following(history, repro, night) for history in _histories(repro)]
    for each in followed:
        each.follow()
    checked = Checked(
        sightings=[sighting for each in followed for sighting in each.sightings],
        faults=[fault for each in followed for fault in each.faults],
        turns=[turn for each in followed for turn in each.turns],
    )
    if not checked.sightings:
        return checked

    in_place = [each for each in findings.workarounds if not each.code.startswith("pip ")]
    withdrawals = []
    for each in followed:
        if cell := each.newly_failing_cell():
            in_place, more = withdraw(in_place, each.package, cell, repro)
            withdrawals += more
    varied = 1 + len(findings.others)
    histories = [each.history() for place, each in enumerate(followed) if place < varied or each.sightings]
    update = {
        **dict(histories[0]),
        "others": histories[1:],
        "workarounds": workarounds.ranked(histories, repro.baseline, in_place, job, night),
        "turns": [*findings.turns, *checked.turns],
        "trials": [trial for trial in ledger.judged() if all(each.keeps(trial) for each in followed)],
    }
    return checked.model_copy(
        update={"findings": findings.model_copy(update=update), "withdrawals": withdrawals}
    )


def _histories(repro: Repro) -> list[History]:
    """The verdict's, and one for each package of the script that was pinned then."""
    findings, baseline = repro.findings, repro.baseline
    varied = [History(**{name: getattr(findings, name) for name in History.model_fields}), *findings.others]
    pinned = [
        History(package=name, releases=[version], cells=[baseline])
        for name, version in baseline.packages.items()
        if name in ("torch", *repro.plan.imported) and name not in {each.package for each in varied}
    ]
    return [*varied, *pinned]
