"""Run by Python itself, as a script's child process starts."""

import os
from pathlib import Path

from repro_templates.harness.request import FOLLOWED_RUN
from repro_templates.harness.unrecorded import watch_child

if FOLLOWED_RUN in os.environ:
    from repro_templates.harness.project.run import follow_child

    follow_child(Path(os.environ[FOLLOWED_RUN]))
else:
    watch_child()
