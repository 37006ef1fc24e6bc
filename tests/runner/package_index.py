"""A package index on loopback, with tiny wheels that uv really installs."""

import hashlib
import io
import os
import threading
import zipfile
from collections import Counter, defaultdict

from flask import Flask, Response, abort, jsonify, request
from werkzeug.serving import make_server


class PackageIndex:
    def __init__(self):
        self.wheels = {}
        self.downloads = Counter()
        self.before_download = lambda: None
        # By a wheel's or a project's name, what its next requests meet: "dropped", "cut short" or a status.
        self.faults = defaultdict(list)
        app = Flask(__name__)
        app.get("/simple/<name>/")(self.page)
        app.get("/files/<filename>")(self.download)
        self.server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.port}/simple"
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def add(self, name, version, day=None, requires=(), size=0, tag="py3-none-any", yanked=False, more=None):
        folder = f"{name}-{version}.dist-info"
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        files = {
            f"{name}/__init__.py": f"__version__ = {version!r}\n_C = None\n",
            f"{name}/_dynamo.py": "",
            f"{name}/weight": os.urandom(size),
            f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
            f"{folder}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        files |= more or {}
        files[f"{folder}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{folder}/RECORD"])
        with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
            for path, content in files.items():
                wheel.writestr(path, content)
        details = {"yanked": yanked} | ({"upload-time": f"{day}T12:00:00Z"} if day else {})
        self.wheels[f"{name}-{version}-{tag}.whl"] = (data.getvalue(), details)

    def page(self, name):
        if self.faults[name]:
            abort(self.faults[name].pop(0))
        files = [
            {
                "filename": file,
                "url": f"/files/{file}",
                "hashes": {"sha256": hashlib.sha256(data).hexdigest()},
            }
            | details
            for file, (data, details) in self.wheels.items()
            if file.startswith(f"{name}-")
        ]
        response = jsonify(meta={"api-version": "1.1"}, name=name, files=files) if files else abort(404)
        response.content_type = "application/vnd.pypi.simple.v1+json"
        return response

    def download(self, filename):
        self.before_download()
        self.downloads[filename] += 1
        data = self.wheels[filename][0]
        if request.method == "HEAD" or not self.faults[filename]:
            return data
        fault = self.faults[filename].pop(0)
        if fault == "dropped":
            return Response(iter([data[:100]]), headers={"Content-Length": str(len(data))})
        return data[:100] if fault == "cut short" else abort(fault)
