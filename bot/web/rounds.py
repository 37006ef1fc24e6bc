"""The routes by which a runner claims a round of a sweep's checks and reports on it. 409 ends the round."""

from collections.abc import Callable

from flask import Blueprint, abort, g
from flask.typing import ResponseReturnValue
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.sweeps import rounds
from bot.store.sweeps.nights import running_sweep
from bot.store.tables import CheckRow
from bot.tasks.sending import SWEEP, Call, Send
from bot.web.messages import NO_CONTENT, NUMBER, read_message
from workers.schema.protocol import AttemptFailure, ClaimRequest
from workers.schema.sweep import CheckResult
from workers.schema.triage import Trial

CHECK = f"/rounds/<key>/checks/<{NUMBER}:check_id>"
NOT_HELD = "this runner no longer holds the round"


class RoundRoutes:
    def __init__(self, settings: ServerSettings, database: Database, send: Send) -> None:
        self._settings = settings
        self._database = database
        self._send = send

    def add_to(self, routes: Blueprint) -> None:
        """Which checks the runner's token."""
        routes.post("/rounds")(self.claim_round)
        routes.post("/rounds/<key>/beat")(self.beat_round)
        routes.post("/rounds/<key>/release")(self.release_round)
        routes.post(f"{CHECK}/trials/<{NUMBER}:position>")(self.check_trial)
        routes.post(f"{CHECK}/result")(self.check_result)
        routes.post(f"{CHECK}/setback")(self.check_setback)

    def claim_round(self) -> ResponseReturnValue:
        applicant = read_message(ClaimRequest)
        with self._database.begin() as session:
            rounds.take_round(session, applicant, g.token, self._settings)
        with self._database() as session:  # outside the lock, as findings are large
            held = rounds.held_round(session, applicant.key, g.token, self._settings)
            if not held and running_sweep(session):
                self._send(Call(SWEEP))  # it may be over
        return held.model_dump(mode="json") if held else NO_CONTENT

    def beat_round(self, key: str) -> ResponseReturnValue:
        with self._database.begin() as session:
            is_held = rounds.renew_round(session, _word(key), g.token, self._settings)
        return NO_CONTENT if is_held else abort(409, NOT_HELD)

    def release_round(self, key: str) -> ResponseReturnValue:
        with self._database.begin() as session:
            rounds.release_round(session, _word(key), g.token)
        return NO_CONTENT

    def check_trial(self, key: str, check_id: int, position: int) -> ResponseReturnValue:
        trial = read_message(Trial)
        return self._note(key, check_id, lambda session, row: rounds.add_trial(session, row, position, trial))

    def check_result(self, key: str, check_id: int) -> ResponseReturnValue:
        checked = read_message(CheckResult)
        return self._note(key, check_id, lambda session, row: rounds.finish(session, row, checked))

    def check_setback(self, key: str, check_id: int) -> ResponseReturnValue:
        setback = read_message(AttemptFailure)
        return self._note(key, check_id, lambda _, row: rounds.set_back(row, setback, self._settings))

    def _note(
        self, key: str, check_id: int, note: Callable[[Session, CheckRow], None]
    ) -> ResponseReturnValue:
        with self._database.begin() as session:
            if row := rounds.hold_check(session, check_id, _word(key), g.token, self._settings):
                note(session, row)
            elif not rounds.has_ended(session, check_id, key, g.token):
                abort(409, NOT_HELD)
        return NO_CONTENT


def _word(key: str) -> str:
    return key if key.isascii() and key.isprintable() else abort(409, NOT_HELD)
