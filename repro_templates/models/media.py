"""Replaces the images, videos and files that a script would download, and skips writing its videos."""

from __future__ import annotations

import functools
import importlib
import io
import re
import sys
from typing import Any, Callable

from repro_templates.harness.importing import when_imported
from repro_templates.models.context import FEW_FRAMES, StandInContext
from repro_templates.models.patching import is_local

SIDE = 512  # a pipeline's call shrinks the image like any other
PICTURE_URL = re.compile(r"\.(png|jpe?g|webp|bmp)\b", re.IGNORECASE)


def install(context: StandInContext) -> None:
    for module, hook in (
        ("diffusers.utils", _hook_diffusers),
        ("transformers.image_utils", _hook_load_image),
        ("PIL.Image", _hook_pillow),
        ("requests", _hook_requests),
        ("huggingface_hub", _hook_downloads),
    ):
        when_imported(module, functools.partial(hook, context))


def _picture(context: StandInContext, source: Any) -> Any:
    pillow = importlib.import_module("PIL.Image")
    context.note(f"{source} is replaced by a gradient of {SIDE} x {SIDE} pixels.")
    ramp = pillow.linear_gradient("L")
    return pillow.merge("RGB", (ramp, ramp.rotate(90), pillow.radial_gradient("L"))).resize((SIDE, SIDE))


def _png(context: StandInContext, source: Any) -> io.BytesIO:
    file = io.BytesIO()
    _picture(context, source).save(file, "PNG")
    return io.BytesIO(file.getvalue())


def _replace_first_argument(module: Any, name: str, replacement: Callable[[Any], Any]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        args = args or tuple(kwargs.pop(key) for key in ("image", "fp") if key in kwargs)
        if args and not is_local(args[0]):
            args = (replacement(args[0]), *args[1:])
        return original(*args, **kwargs)

    setattr(module, name, replaced)


def _hook_load_image(context: StandInContext, module: Any) -> None:
    if hasattr(module, "load_image"):
        _replace_first_argument(module, "load_image", functools.partial(_picture, context))


def _hook_pillow(context: StandInContext, module: Any) -> None:
    _replace_first_argument(module, "open", functools.partial(_png, context))


def _hook_diffusers(context: StandInContext, utils: Any) -> None:
    def load_video(video: str, convert_method: Any = None) -> Any:
        frames = [_picture(context, video).rotate(frame) for frame in range(FEW_FRAMES)]
        return convert_method(frames) if convert_method else frames

    def export_to_video(video_frames: Any, output_video_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        context.note("No video file is written.")
        return output_video_path

    _hook_load_image(context, utils)
    for function in (load_video, export_to_video):
        if hasattr(utils, function.__name__):
            setattr(utils, function.__name__, function)


def _hook_requests(context: StandInContext, requests: Any) -> None:
    original = requests.get

    @functools.wraps(original)
    def get(url: Any, *args: Any, **kwargs: Any) -> Any:
        if not PICTURE_URL.search(str(url)):
            return original(url, *args, **kwargs)
        response = requests.Response()
        response.status_code, response.raw = 200, _png(context, url)
        return response

    requests.get = get


def _hook_downloads(context: StandInContext, hub: Any) -> None:
    """Make the script's own downloads return a missing path, which gets a stand-in, and skip `login`."""

    def replace(name: str) -> None:
        lazily = hub.__getattr__

        def download(*args: Any, **kwargs: Any) -> Any:
            if sys._getframe(1).f_globals.get("__name__") != "__main__":
                return lazily(name)(*args, **kwargs)
            path = "/".join([*args[:2], *(kwargs[key] for key in ("repo_id", "filename") if key in kwargs)])
            context.note(f"{path} is not downloaded.")
            return path

        setattr(hub, name, download)

    replace("hf_hub_download")
    replace("snapshot_download")
    hub.login = lambda *args, **kwargs: context.note("The script does not log in to the hub.")
