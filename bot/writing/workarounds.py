"""The words for a workaround."""

from workers.schema.triage import Workaround


def workaround_title(workaround: Workaround) -> str:
    """As Markdown, for the middle of a sentence."""
    if workaround.remedy:
        return workaround.remedy.title
    override = workaround.override
    if not override:
        libraries = ", with the libraries of its date" if workaround.with_libraries else ""
        return f"{workaround.kind} to {workaround.package} {workaround.verified_on}{libraries}"
    if override.uncompiled:
        return f"keep `{override.uncompiled}` out of the graph"
    if override.settings:
        return f"set `{str(override).replace('=', ' = ')}`"
    return f"pass `{override}`"


def workaround_heading(workaround: Workaround) -> str:
    title = workaround_title(workaround)
    return title[:1].upper() + title[1:]


def workaround_status(workaround: Workaround) -> str:
    if workaround.verified:
        return f"verified on {workaround.package} {workaround.verified_on}"
    if workaround.withdrawn_in:
        return f"withdrawn: it no longer works on {workaround.withdrawn_in}"
    return "untested"
