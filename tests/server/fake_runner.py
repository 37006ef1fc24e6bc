"""A runner's real process round an investigation that needs no torch. `stall` hangs after one trial."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.server import samples
from workers.link import LinkSettings
from workers.tasks import work


def investigate(job, on_progress, known):
    print(f"known trials: {len(known)}", flush=True)

    def report(progress):
        on_progress(progress)
        if "stall" in sys.argv:
            with ThreadPoolExecutor() as trials:  # which, like real ones, no exception cuts short
                endless = trials.submit(threading.Event().wait)
                print("stalled", flush=True)
                endless.result()

    return samples.investigate(job, report, known)


if __name__ == "__main__":
    sys.exit(work(LinkSettings.load(), investigate))
