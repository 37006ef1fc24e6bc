"""A runner's real process round quick trials that need no torch. Words in a script make it misbehave."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from bot.cli.processes import start_log
from testkit import samples
from workers.daemon import loop
from workers.link import LinkSettings

STALLS = "stalls after one trial"  # unless it is taken up from another runner
KILLS = "kills its runner"
SPINS = "keeps a core busy"
WAITS = "waits in each trial"
FIXED = "passes on the newest release"
TRIAL_SECONDS, WAITING_SECONDS = 0.05, 1


def investigate(job, on_progress, known):
    print(f"{os.getpid()} begins with {len(known)} known trials", flush=True)
    script = job.snippet or ""
    if KILLS in script:
        os.kill(os.getpid(), signal.SIGKILL)

    def report(progress):
        time.sleep(WAITING_SECONDS if WAITS in script else TRIAL_SECONDS)
        on_progress(progress)
        while SPINS in script:
            sum(range(10**7))
            on_progress(progress)
        if STALLS in script and not known:
            with ThreadPoolExecutor() as trials:  # which, like real ones, no exception cuts short
                endless = trials.submit(threading.Event().wait)
                print(f"{os.getpid()} stalled", flush=True)
                endless.result()

    found = samples.investigate(job, report, known)
    return _fixed_in("2.6.0", found) if FIXED in script else found


def _fixed_in(release, found):
    more = {"releases": [*found.releases, release], "trials": [*found.trials, samples.trial(release, "good")]}
    return found.model_copy(update={"fixed_in": release, "next_good": release, **more})


def body_that(misbehaves):
    return samples.BODY.replace("print(", f"print({misbehaves!r}, ")


if __name__ == "__main__":
    start_log("runner")
    loop.WIND_UP_SECONDS = 1
    sys.exit(loop.work(LinkSettings.load(), investigate, samples.follow_up))
