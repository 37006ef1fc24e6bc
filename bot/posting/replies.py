"""The short replies to a comment whose commands were not carried out."""

from collections.abc import Sequence

from bot.commands.command import Slip
from bot.repository_config import PATH
from bot.writing.markdown import span

REFUSALS = {
    "role": "Commands need the triage role or higher here. The issue's author may use `/triage run`.",
    "quota": "You have used up your runs for the day. Try again tomorrow, or ask a maintainer.",
    "retracted": "A maintainer has retracted the verdict, so only a maintainer can run it again.",
    "off-topic": "This issue doesn't seem to be about torch.compile, so only a maintainer can run it.",
}


def slip_reply(author: str, slips: Sequence[Slip]) -> str:
    lines = (f"{slip.problem}. Did you mean {span(f'/triage {slip.nearest}', 400)}?" for slip in slips)
    return f"{span(author)}: " + "  \n".join(dict.fromkeys(lines))


def refusal_reply(author: str, reason: str) -> str:
    return f"{span(author)}: {REFUSALS[reason]}"


def config_reply(author: str, mistake: str) -> str:
    return (
        f"{span(author)}: `{PATH}` has a mistake, {span(mistake, 400)}. "
        "The bot posts nothing else in this repository until that is mended."
    )
