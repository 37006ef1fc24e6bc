"""Packs the compiled run's TORCH_TRACE log, with tlparse's report on it."""

from __future__ import annotations

import base64
import io
import subprocess
import zipfile
from pathlib import Path

from repro_templates.harness.request import TLPARSE, TRACE_BYTES, TRACE_FOLDER, TRACE_LOG, Json


def packed_trace(folder: Path) -> Json:
    """Nothing where torch wrote no log, as before 2.3, or where it is too large."""
    logs = sorted(Path(TRACE_FOLDER).glob("*.log"), key=lambda path: path.stat().st_size)
    if not logs:
        return {}
    report = folder / "report"
    if Path(TLPARSE).exists():
        subprocess.run([TLPARSE, logs[-1], "--no-browser", "-o", report], capture_output=True)
    pages = {str(path.relative_to(report)): path for path in sorted(report.rglob("*")) if path.is_file()}
    pages = {name: path for name, path in pages.items() if not name.startswith("raw.")}  # the log again
    for files in ({TRACE_LOG: logs[-1], **pages}, {TRACE_LOG: logs[-1]}):
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in files.items():
                archive.write(path, name)
        if packed.tell() <= TRACE_BYTES:
            return {"trace": base64.b64encode(packed.getvalue()).decode()}
    return {}
