"""One attempt at an issue's job: its investigation, or a follow-up."""

from collections.abc import Callable, Sequence

from workers.daemon.attempt import Attempt, OnProgress
from workers.daemon.bot_client import BotClient
from workers.schema.follow_up import FollowUp, FollowUpResult
from workers.schema.protocol import Claim
from workers.schema.triage import Findings, Job, Trial

Investigate = Callable[[Job, OnProgress, Sequence[Trial]], Findings | FollowUpResult]
Follow = Callable[[FollowUp, Job, OnProgress, Sequence[Trial]], FollowUpResult]


class JobAttempt(Attempt):
    def __init__(self, bot: BotClient, claim: Claim, interrupt: Callable[[], None] = lambda: None) -> None:
        super().__init__(bot, claim, str(claim), interrupt)
        self._claim = claim

    def run(self, investigate: Investigate) -> None:
        claim = self._claim
        with self.heartbeat():
            self.run_and_report(lambda on_progress: investigate(claim.job, on_progress, claim.known))
