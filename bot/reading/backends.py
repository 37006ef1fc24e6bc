"""Compilers of other projects that plug into torch.compile. A failure under one may not be torch's."""

import re

# The first that fits is named, so one that is built on another comes after it.
NAMES = {
    "nexfort": "nexfort",
    "onediff": "onediffx?",
    "stable-fast": "sfast|stable-fast",
    "Torch-TensorRT": "(?:torch[-_])?tensorrt",
    "OpenVINO": "openvino",
    "IPEX": "ipex|intel_extension_for_pytorch",
    "OpenXLA": "openxla|torch_xla",
    "Hidet": "hidet",
    "TVM": "tvm",
    "ONNX Runtime": "onnxrt",
    "Thunder": "thunder",
    "MIGraphX": "(?:torch_)?migraphx",
    "Gaudi": "hpu_backend",
}
BACKEND_ARGUMENT = re.compile(r"""backend ?[=:] ?["']([\w-]{1,40})["']""")
PACKAGE_IN_PATH = re.compile(r"-packages[/\\]([\w-]{1,40})[/\\]")


def third_party_backend(title: str, text: str) -> str | None:
    """A list of installed packages doesn't count: it must be in the title, the call or the traceback."""
    in_use = {*BACKEND_ARGUMENT.findall(text), *PACKAGE_IN_PATH.findall(text)}
    for name, word in NAMES.items():
        if re.search(rf"\b(?:{word})\b", title, re.IGNORECASE) or any(
            re.fullmatch(word, used) for used in in_use
        ):
            return name
    return None
