"""What holds answers back, beside a lack of runners."""

from pydantic import BaseModel
from sqlalchemy import case, exists, func, select

from bot.store.columns import now
from bot.store.marks import PAUSED, RECOVERED
from bot.store.overview import is_control_alive
from bot.store.tables import DeliveryRow, IssueRow, MarkRow
from bot.web.dashboard.views.viewer import Viewer


class Delays(BaseModel):
    control_is_down: bool
    events_refused: bool  # GitHub's errors keep events from being read
    # Comments that are owed, by why they wait.
    paced: int = 0
    refused: int = 0
    given_up: int = 0
    misconfigured: int = 0


_WHY = case(
    (IssueRow.state == "held", "misconfigured"),
    (IssueRow.state == "failed", "given_up"),
    (IssueRow.failures > 0, "refused"),
    (IssueRow.unfinished == 0, "paced"),  # or else a task is at work on it
).label("why")
_MARKS = select(
    select(MarkRow.at).filter_by(name=PAUSED).scalar_subquery(),
    select(MarkRow.at).filter_by(name=RECOVERED).scalar_subquery(),
    exists().where(DeliveryRow.state == "pending", DeliveryRow.failures > 0),
)


def pause_and_delays(viewer: Viewer) -> tuple[bool, Delays]:
    paused, recovered, events_refused = viewer.session.execute(_MARKS).one()
    is_put_off = (IssueRow.state != "publishing") | (IssueRow.due_at > now())
    owed = select(_WHY, func.count()).where(IssueRow.state.in_(["publishing", "failed", "held"]), is_put_off)
    counts = viewer.session.execute(owed.where(viewer.issues).group_by("why"))
    silence = (now() - recovered).total_seconds() if recovered else None
    return paused is not None, Delays(
        control_is_down=not is_control_alive(silence, viewer.settings),
        events_refused=events_refused,
        **{why: count for why, count in counts if why},
    )
