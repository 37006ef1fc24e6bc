"""Runs a script with stand-ins for its models: python -m repro_templates.models tiny|meta|real SCRIPT"""

import runpy
import sys

from repro_templates.models import stand_in

stand_in(sys.argv[1], [])
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
