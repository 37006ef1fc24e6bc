"""What a runner and the bot say to each other about the work, beside the messages proper."""

from typing import Annotated

from pydantic import StringConstraints

from workers.schema.follow_up import FollowUp
from workers.schema.triage import Device, Job, Message, Trial

Word = Annotated[str, StringConstraints(pattern=r"^[!-~]{1,100}$")]


class Presence(Message):
    """A runner's sign of life."""

    name: Word  # for the operator; the token alone says who may claim
    device: Device
    idle: bool = False


class PresenceReply(Message):
    beat_seconds: float


class ClaimRequest(Presence):
    key: Word  # new for each claim, so that one can be repeated


class Claim(Message):
    """The bot's answer to the runner that gets a job."""

    job_id: int
    delivery: str | None  # for the log
    attempt: int
    job: Job
    known: list[Trial]  # from earlier attempts, or from the job before
    beat_seconds: float
    follow_up: FollowUp | None = None  # if the job has its verdict, and this is what comes after

    def __str__(self) -> str:
        return f"delivery {self.delivery}, job {self.job_id}"


class Heartbeat(Message):
    step: str | None = None


class AttemptFailure(Message):
    """Why an attempt gave no findings."""

    reason: str
    retry: bool  # False when the job asks for what can't be had; then the issue is told the reason
