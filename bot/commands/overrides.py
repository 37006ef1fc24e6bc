"""The arguments of `/triage try`: `dynamic=False, torch._inductor.config.pattern_matcher = False`."""

import re

from bot.commands.command import ParseError
from bot.commands.spelling import nearest
from bot.writing.markdown import span
from workers.schema.triage import Override

BOOLEANS = {"true": True, "false": False}
ARGUMENTS = {
    "backend": ("aot_eager", "eager", "aot_eager_decomp_partition", "cudagraphs", "inductor"),
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "dynamic": ("False", "True"),
    "fullgraph": ("False", "True"),
}
# People shorten the long names: `inductor.pattern_matcher`, `_dynamo.config.specialize_int`.
LAYER_SETTING = re.compile(r"(?:torch\.)?_?(dynamo|inductor|functorch)\.(?:config\.)?(?!config$)(.+)")
OTHER_SETTINGS = ("torch.compiler.config.", "torch.fx.experimental._config.", "torch.backends.")
DOTTED_NAME = re.compile(r"(?!.*__)[a-z_]\w*(\.[a-z_]\w*)+", re.ASCII)


def parse_override(text: str) -> Override:
    """Parse lower-case `name=value` pairs into arguments of torch.compile and config settings."""
    arguments: dict[str, bool | str] = {}
    settings: dict[str, bool | int] = {}
    unquoted = re.sub("[\"'\u201c\u201d\u2018\u2019]", "", text)
    for entry in re.sub(r" ?= ?", "=", re.sub("[,; ]+", " ", unquoted)).split():
        if entry in ("with", "and"):
            continue
        name, _, value = entry.partition("=")
        if "." in name:
            setting = _setting_name(name)
            settings[setting] = _setting_value(setting, value)
        else:
            arguments[name] = _argument(name, value)
    if not arguments and not settings:
        raise ParseError("There is nothing to try")
    return Override(arguments=arguments, settings=settings)


def _argument(name: str, value: str) -> bool | str:
    if name not in ARGUMENTS:
        problem = f"{span(name, 80)} is not one of {', '.join(ARGUMENTS)}, nor a dotted setting"
        for argument in ("backend", "mode"):
            if name in ARGUMENTS[argument]:  # a value without its name, as in `try eager`
                raise ParseError(problem, _suggest_argument(argument, name))
        if meant := nearest(name, ARGUMENTS):
            raise ParseError(problem, _suggest_argument(meant, value))
        raise ParseError(problem, _suggest_setting(name, value))
    if value not in map(str.lower, ARGUMENTS[name]):
        raise ParseError(f"`{name}` is one of {', '.join(ARGUMENTS[name])}", _suggest_argument(name, value))
    return BOOLEANS.get(value, value)


def _suggest_setting(name: str, value: str) -> str | None:
    """A bare name such as `capture_scalar_outputs` is most often one of Dynamo's."""
    setting = f"torch._dynamo.config.{name}"
    if value in BOOLEANS and DOTTED_NAME.fullmatch(setting):
        return f"try {setting}={BOOLEANS[value]}"
    return None


def _suggest_argument(name: str, value: str) -> str:
    return f"try {name}={nearest(value, ARGUMENTS[name]) or ARGUMENTS[name][0]}"


def _setting_name(name: str) -> str:
    if DOTTED_NAME.fullmatch(name):
        if match := LAYER_SETTING.fullmatch(name):
            return f"torch._{match[1]}.config.{match[2]}"
        if name.startswith(OTHER_SETTINGS):
            return name
    raise ParseError(
        f"{span(name, 80)} is not a setting of torch's compiler or backends",
        "try torch._inductor.config.pattern_matcher=False",
    )


def _setting_value(name: str, value: str) -> bool | int:
    if value in BOOLEANS:
        return BOOLEANS[value]
    if re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    raise ParseError("A setting takes True, False or a whole number", f"try {name}=False")
