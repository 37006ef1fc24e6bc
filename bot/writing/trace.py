"""Reads the TORCH_TRACE log of a failing run, and lists its compilations and their artifacts.

The script could have forged the log, or tlparse's HTML report on it. So the dashboard never serves that
report: it shows this list in a template of its own, and each artifact as plain text.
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

FILE_BYTES = 20 * 10**6  # the limit on the unpacked log
MOST_RECORDS = 2000
NAME_LENGTH, FAILURE_LENGTH = 200, 2000
# A record is a log prefix and a line of JSON, followed by the lines of its payload, each indented by a tab.
RECORD = re.compile(rb'^V[^\]\n]{1,300}\] (\{"(\w{1,80})":.*)\n((?:\t.*\n?)*+)', re.MULTILINE)
TIMINGS = b"chromium_event"  # most records are of this kind, and are useless without a viewer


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
    file: str  # the name that `artifact_in` takes


@dataclass
class Compilation:
    id: str  # empty for the records that belong to no frame
    place: str = ""
    failure: str = ""
    artifacts: list[Artifact] = field(default_factory=list)


def trace_archive(trials: list[Trial]) -> bytes | None:
    """Return the zip file with the TORCH_TRACE log and tlparse's report, or None if no trial has one."""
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
    """Unpack the TORCH_TRACE log. Return None if it is missing, corrupt or larger than `FILE_BYTES`."""
    try:
        if not (archive := trace_archive(trials)):
            return None
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            # zipfile unpacks only deflate in chunks. Any other method could fill the memory in one step.
            if files.getinfo(TRACE_LOG).compress_type != zipfile.ZIP_DEFLATED:
                return None
            content = files.open(TRACE_LOG).read(FILE_BYTES + 1)
    except KeyError:
        return None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        log.warning("A trace can't be read: %s", type(error).__name__)
        return None
    return content if len(content) <= FILE_BYTES else None


def compilations_in(log: bytes) -> list[Compilation]:
    found: list[Compilation] = []
    under_way: dict[str, Compilation] = {}
    for file, match in _records(log):
        try:
            record = TraceRecord.model_validate_json(match[1])
        except ValidationError:  # torch didn't write it
            continue
        kind, payload = match[2].decode(), match[3]
        metrics, compile_id = record.compilation_metrics, record.compile_id
        if not (kind == "dynamo_start" or metrics or payload):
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
        if payload:
            name = record.artifact.name if record.artifact else kind
            compilation.artifacts.append(Artifact(name[:NAME_LENGTH], file))
    return found


def artifact_in(log: bytes, file: str) -> bytes | None:
    """Return the content of the artifact that `compilations_in` named `file`, or None if there is none."""
    payload = next((match[3] for name, match in _records(log) if name == file), None)
    return payload and payload.removeprefix(b"\t").replace(b"\n\t", b"\n")


def _records(log: bytes) -> Iterator[tuple[str, re.Match[bytes]]]:
    """Yield the log's first records, each with the file name under which its payload is served."""
    useful = (match for match in RECORD.finditer(log) if match[2] != TIMINGS)
    for index, match in enumerate(islice(useful, MOST_RECORDS)):
        yield f"{index}.txt", match
