"""The labels of an issue. All are named here: no text of an issue or a script becomes one."""

from bot.reading.report import Report
from workers.messages import Findings, Kind, Layer, Status

STATUSES: dict[Status, str] = {
    "reproduced": "reproduced",
    "not-reproduced": "not reproduced",
    "not-a-compile-bug": "fails in eager",
    "needs-repro": "needs repro",
    "needs-gpu": "needs gpu",
}
KINDS: dict[Kind | None, str] = {
    "wrong-result": "wrong result",
    "crash": "crash",
    "hang": "hang",
    "graph-break": "graph break",
    "recompile": "recompile",
}
LAYERS: dict[Layer | None, str] = {"dynamo": "dynamo", "aot_autograd": "aot-autograd", "inductor": "inductor"}


def labels_for(report: Report, findings: Findings | None) -> list[str]:
    if not report.is_compile:
        return []
    if findings is None:
        return ["compile"]
    labels = [
        "compile",
        STATUSES.get(findings.status),
        "regression" if findings.last_good else None,
        "fixed in newer release" if findings.next_good and not findings.fails_again else None,
        KINDS.get(findings.kind),
        LAYERS.get(findings.layer),
        "has workaround"
        if any(w.verified and not w.disables_compile for w in findings.workarounds)
        else None,
    ]
    return [label for label in labels if label]
