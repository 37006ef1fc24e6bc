"""Has a draft's eager run record the values at some of its calls, loops and functions."""

import ast
import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, TypeAdapter, ValidationError

from repro_templates.harness.literals import RECORDED_VALUES, ValueRecorder
from workers.follow_ups.minimise.drafts import Draft
from workers.script.editing import PARSE_ERRORS

log = logging.getLogger(__name__)

RECORDER = "_recorded_values"
PROBE = f"""\
from {ValueRecorder.__module__} import {ValueRecorder.__name__}
{RECORDER} = {ValueRecorder.__name__}({{turn}})
try:
    pass
finally:
    print({RECORDER}.report())
"""
Site = ast.Call | ast.For | ast.FunctionDef


class _Texts(BaseModel):
    args: list[str | None]
    keywords: dict[str, str | None]


REPORT = TypeAdapter(dict[int, list[_Texts]])


@dataclass(frozen=True)
class Values:
    """The arguments of one call, or a loop's variables in one turn. One with no literal is None."""

    args: list[ast.expr | None]
    kwargs: dict[str, ast.expr | None]


def record(
    draft: Draft, sites: Sequence[Site], failing_turn: int, run_in_eager: Callable[[str], str]
) -> dict[Site, list[Values]]:
    """Return a few sets of values for each site that ran, the likeliest to fail first."""
    output = run_in_eager(_probe(draft, sites, failing_turn)) if sites else ""
    try:
        report = REPORT.validate_json(output.rpartition(RECORDED_VALUES)[2].partition("\n")[0])
    except ValidationError:
        log.info("A draft's values were not recorded, so its calls and loops stay")
        return {}
    return {site: list(map(_parsed, report.get(number, []))) for number, site in enumerate(sites)}


def parameters_of(function: ast.FunctionDef) -> list[str]:
    """Return the positional ones, without `self`."""
    names = [each.arg for each in [*function.args.posonlyargs, *function.args.args]]
    return names[1:] if names[:1] == ["self"] else names


def _probe(draft: Draft, sites: Sequence[Site], failing_turn: int) -> str:
    swaps: dict[ast.AST, ast.AST | list[ast.stmt] | None] = {
        node: None
        for node in draft.tree.body
        if isinstance(node, ast.ImportFrom) and node.module == "__future__"
    }
    for number, site in enumerate(sites):
        if isinstance(site, ast.Call):
            noting = ast.Attribute(ast.Name(RECORDER), "noting")
            swaps[site.func] = ast.Call(noting, [ast.Constant(number), copy.copy(site.func)], [])
            continue
        if isinstance(site, ast.For):
            names = [node.id for node in ast.walk(site.target) if isinstance(node, ast.Name)]
            arguments = [f"{name}={name}" for name in dict.fromkeys(names)]
        else:
            arguments = [*parameters_of(site), *(f"{each.arg}={each.arg}" for each in site.args.kwonlyargs)]
        note = ast.parse(f"{RECORDER}.note({', '.join([str(number), *arguments])})").body
        swaps[site.body[0]] = [*note, copy.copy(site.body[0])]
    probe = ast.parse(PROBE.format(turn=failing_turn))
    guarded = probe.body[-1]
    assert isinstance(guarded, ast.Try)
    guarded.body += draft.swapped(swaps).tree.body
    return ast.unparse(probe)


def _parsed(texts: _Texts) -> Values:
    kwargs = {name: _expression(text) for name, text in texts.keywords.items() if name.isidentifier()}
    return Values(list(map(_expression, texts.args)), kwargs)


def _expression(text: str | None) -> ast.expr | None:
    """The text is the sandbox's. Like the script that it joins, it is only ever run there."""
    try:
        return ast.parse(text, mode="eval").body if text else None
    except PARSE_ERRORS:
        return None
