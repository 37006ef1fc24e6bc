"""What was measured of run time, compile time or memory."""

from statistics import median

from workers.schema.kinds import CostKind
from workers.schema.triage import Measurement

SUBJECTS: dict[CostKind, str] = {
    "slow": "a call takes",
    "compile-time": "compiling takes",
    "memory": "memory peaks at",
}
TIMES = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
SIZES = ((1e9, "GB"), (1e6, "MB"))
# Guards and wrappers take about so long, however little the function does.
FIXED_COST_SECONDS = 1e-4


def cost_account(measured: Measurement) -> str:
    amounts, others = measured.amounts, measured.other_amounts
    where = f" on {measured.release}" if measured.release else ""
    told = f"{SUBJECTS[measured.kind].capitalize()} {'over ' if measured.is_at_least else ''}"
    told += _amount(median(amounts), measured.kind) + where
    if others and all(others):
        ratios = sorted(amount / other for amount, other in zip(amounts, others, strict=True))
        reference = "in eager" if measured.against == "eager" else f"on {measured.against}"
        told += f", against {_amount(median(others), measured.kind)} {reference}: {median(ratios):.1f} times"
        spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
    else:
        spread = " to ".join(_amount(end, measured.kind) for end in (min(amounts), max(amounts)))
    return " ".join(
        filter(None, [f"{told} ({spread} in {len(amounts)} rounds).", _counts(measured), _why(measured)])
    )


def _amount(amount: float, kind: CostKind) -> str:
    units = SIZES if kind == "memory" else TIMES
    size, unit = next((pair for pair in units if amount >= pair[0]), units[-1])
    return f"{amount / size:.{0 if amount >= 10 * size else 1}f} {unit}"


def _counts(measured: Measurement) -> str:
    if not measured.counts:
        return ""
    ours, theirs = measured.counts[0], measured.counts[-1]
    counts = [
        f"{name} {count}" + (f" (was {theirs[name]})" if theirs.get(name, count) != count else "")
        for name, count in ours.items()
        if count
    ]
    return f"Counted: {', '.join(counts)}." if counts else ""


def _why(measured: Measurement) -> str:
    if (measured.kind, measured.against) != ("slow", "eager"):
        return ""
    extra = median(measured.amounts) - median(measured.other_amounts)
    return (
        "That is about the fixed cost of a compiled call, which pays off only where the call does more work."
        if median(measured.other_amounts) < 2 * extra < 2 * FIXED_COST_SECONDS
        else ""
    )
