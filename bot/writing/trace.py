"""The baseline's TORCH_TRACE log and tlparse report. A script could have written any of it.

Lists what a TORCH_TRACE log holds, as plain values.

A script can write to its log, and to tlparse's report on it. So the pages never serve that report. They show
this list in a template of their own, and each artifact as plain text.
"""

import base64
import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from packaging.version import Version
from pydantic import BaseModel, ConfigDict, ValidationError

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


MOST_RECORDS = 2000
NAME_LENGTH, FAILURE_LENGTH = 200, 2000
# A log's prefix and a line of JSON. The lines of its payload follow, each after a tab.
RECORD = re.compile(rb'^V[^\]\n]{1,300}\] (\{"(\w{1,80})":.*)\n((?:\t.*\n?)*+)', re.MULTILINE)
TIMINGS = b"chromium_event"  # most of a log's records, and of no use without a viewer


class CompilationMetrics(BaseModel):
    co_name: str | None = None
    co_filename: str | None = None
    co_firstlineno: int | None = None
    fail_reason: str | None = None


class ArtifactName(BaseModel):
    name: str


class TraceRecord(BaseModel):
    model_config = ConfigDict(strict=True)

    frame_id: int | None = None
    frame_compile_id: int | None = None
    artifact: ArtifactName | None = None
    compilation_metrics: CompilationMetrics | None = None

    @property
    def compile_id(self) -> str:
        return "" if self.frame_id is None else f"{self.frame_id}/{self.frame_compile_id}"[:NAME_LENGTH]


@dataclass(frozen=True)
class Artifact:
    name: str  # such as dynamo_output_graph
    file: str  # for `artifact_in`


@dataclass
class Compilation:
    id: str  # empty for the records that belong to no frame
    place: str = ""
    failure: str = ""
    artifacts: list[Artifact] = field(default_factory=list)


def compilations_in(log: bytes) -> list[Compilation]:
    found: list[Compilation] = []
    under_way: dict[str, Compilation] = {}
    for file, match in _records(log):
        try:
            record = TraceRecord.model_validate_json(match[1])
        except ValidationError:  # torch didn't write it
            continue
        kind, metrics, compile_id = match[2].decode(), record.compilation_metrics, record.compile_id
        if not (kind == "dynamo_start" or metrics or match[3]):
            continue
        # Frames are numbered from 0 again after `torch._dynamo.reset()`.
        if kind == "dynamo_start" or compile_id not in under_way:
            under_way[compile_id] = Compilation(compile_id)
            found.append(under_way[compile_id])
        compilation = under_way[compile_id]
        if metrics and metrics.co_name:
            place = f"{metrics.co_name} in {metrics.co_filename}:{metrics.co_firstlineno}"
            compilation.place = place[:NAME_LENGTH]
            compilation.failure = (metrics.fail_reason or "")[:FAILURE_LENGTH]
        if match[3]:
            name = record.artifact.name if record.artifact else kind
            compilation.artifacts.append(Artifact(name[:NAME_LENGTH], file))
    return found


def artifact_in(log: bytes, file: str) -> bytes | None:
    payload = next((match[3] for name, match in _records(log) if name == file), None)
    return payload and payload.removeprefix(b"\t").replace(b"\n\t", b"\n")


def _records(log: bytes) -> Iterator[tuple[str, re.Match[bytes]]]:
    """Yield the first records, each with the name under which its payload is served."""
    telling = (match for match in RECORD.finditer(log) if match[2] != TIMINGS)
    for place, match in enumerate(islice(telling, MOST_RECORDS)):
        yield f"{place}.txt", match
