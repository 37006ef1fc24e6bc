"""One trial: read the request, run it, and print the observation as JSON."""

import json
import sys
from pathlib import Path

from repro_templates.harness.request import Request
from repro_templates.harness.trial import observe

json.dump(observe(Request(**json.loads(Path(sys.argv[1]).read_bytes()))), sys.stdout)
