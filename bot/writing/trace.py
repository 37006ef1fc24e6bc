"""The baseline's TORCH_TRACE log and tlparse report. A script could have written any of it."""

import base64
import io
import logging
import zipfile
import zlib

from packaging.version import Version

from repro_templates.harness.request import TRACE_BYTES, TRACE_LOG
from workers.schema.triage import Findings, Trial

log = logging.getLogger(__name__)

FILE_BYTES = 20 * 10**6  # unpacked


def trace_archive(trials: list[Trial]) -> bytes | None:
    """A zip file."""
    packed = next((trial.observation.trace for trial in trials if trial.observation.trace), None)
    return base64.b64decode(packed) if packed else None


def why_no_trace(findings: Findings) -> str:
    if findings.status != "reproduced" or not findings.baseline:
        return "the issue's script reproduced no failure"
    if findings.kind == "hang":
        return "a hang isn't run again for its trace"
    if Version(torch := findings.baseline.packages["torch"]).release < (2, 3):
        return f"torch {torch} has no TORCH_TRACE"
    return f"torch wrote no log, or one of over {TRACE_BYTES // 1000} kB zipped"


def trace_log(trials: list[Trial]) -> bytes | None:
    """Return None if there is none, or it can't be read within the limit."""
    try:
        if not (archive := trace_archive(trials)):
            return None
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            # Only this method is unpacked bit by bit. The others could fill the memory in one step.
            if files.getinfo(TRACE_LOG).compress_type != zipfile.ZIP_DEFLATED:
                return None
            content = files.open(TRACE_LOG).read(FILE_BYTES + 1)
    except KeyError:
        return None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        log.warning("A trace can't be read: %s", type(error).__name__)
        return None
    return content if len(content) <= FILE_BYTES else None
