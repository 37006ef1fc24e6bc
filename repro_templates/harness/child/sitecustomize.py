"""Python imports this at startup, which lets the harness watch the child processes of a script or test."""

import os
from pathlib import Path

from repro_templates.harness.recording import watch_child
from repro_templates.harness.request import FOLLOWED_RUN

if FOLLOWED_RUN in os.environ:
    from repro_templates.harness.project.run import follow_child

    follow_child(Path(os.environ[FOLLOWED_RUN]))
else:
    watch_child()
