"""The workarounds that move to another release, and the order of all workarounds."""

from collections.abc import Callable, Sequence

from workers.schema.triage import Cell, History, Workaround

# Gives the releases of torchvision and torchaudio that must move along with a cell's torch.
TiedReleases = Callable[[Cell], dict[str, str]]


def ranked_workarounds(
    histories: Sequence[History], baseline: Cell, on_the_baseline: list[Workaround], tied_to: TiedReleases
) -> list[Workaround]:
    """Sort them by what they cost the user: the nearest good release, then those on the bad one."""
    moves = [(history, history.next_good) for history in histories]
    moves += [(history, history.last_good) for history in histories]
    releases = [
        _move(history, version, baseline, tied_to)
        for history, version in moves
        if version and "+" not in version  # a local build is on no index
    ]
    return sorted(
        [*releases[:1], *on_the_baseline, *releases[1:]],
        key=lambda workaround: (not workaround.verified, workaround.disables_compile),
    )


def _move(history: History, version: str, baseline: Cell, tied_to: TiedReleases) -> Workaround:
    package = history.package or ""
    cell = next(cell for cell in history.cells if cell.packages[package] == version)
    along = {name: release for name, release in cell.packages.items() if release != baseline.packages[name]}
    pins = {package: version} | along
    with_libraries = len(pins) > 1
    pins |= tied_to(cell) if "torch" in pins else {}
    return Workaround(
        kind="upgrade" if version == history.next_good else "downgrade",
        with_libraries=with_libraries,
        code=f"pip install {' '.join(f'{name}=={release}' for name, release in pins.items())}",
        verified=True,
        package=package,
        verified_on=version,
    )
