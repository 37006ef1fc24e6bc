"""What a runner and the bot say to each other about one attempt at a job, beside the messages proper."""

from workers.messages import Job, Message, Trial


class Applicant(Message):
    name: str  # for the operator; the token alone says who may claim


class Claim(Message):
    """The bot's answer to the runner that gets a job."""

    attempt: int
    job: Job
    known: list[Trial]  # from earlier attempts
    beat_seconds: float


class Beat(Message):
    step: str | None = None


class Setback(Message):
    """Why an attempt gave no findings."""

    reason: str
    retry: bool
