"""Decides which labels the bot adds to an issue, and which it takes off."""

from collections.abc import Collection, Mapping, Sequence


def label_changes(
    present: Collection[str], wanted: Sequence[str], states: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the labels to remove and those to add. The bot removes only its own, and restores none.

    `present` and the keys of `states` are names in lower case. A state is `ours` or `refused`.
    """
    wanted_by_key = {name.lower(): name for name in wanted}
    stale = [key for key, state in states.items() if state == "ours" and key not in wanted_by_key]
    missing = [name for key, name in wanted_by_key.items() if key not in present and key not in states]
    return stale, missing
