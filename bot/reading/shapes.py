"""The shapes and dtypes that an issue gives for tensors that its script lacks."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod

from workers.schema.triage import DescribedTensor

MOST_TENSORS, MOST_ELEMENTS, MOST_LINES_READ = 12, 50_000_000, 200
# A symbol or a letter, as in (s0, 16) or (B, 3, 32, 32), stands for any size. Dynamo specialises 0 and 1.
ANY_SIZE = 4
SIZE = r"(?:\d{1,7}|s\d{1,3}|[A-Z]|batch(?:_size)?)"
SHAPE = re.compile(
    r"(?:\b[Ss](?:hape[ds]?|ize)\b[^(\[\n]{0,20}(?:\(?\[|\()|\b(?:tensor|input)s? (?:of |is )?[(\[])"
    rf" ?({SIZE}(?: ?, ?{SIZE}){{0,7}}),? ?[)\]]"
)
DTYPE = re.compile(r"\b(b?float16|float32|float64|u?int8|int32|int64|bool|half|double|long|int(?:eger)?)\b")
DTYPES = {"half": "float16", "double": "float64", "long": "int64", "int": "int64", "integer": "int64"}
# The dtype stands in the same clause as the shape, or in the same FakeTensor.
CLAUSE_END = re.compile(r"(?=FakeTensor\()|[.;] | and (?=`?\w+`? (?:is|has|an?|of)\b)")


def described_tensors(text: str, names: Sequence[str]) -> list[DescribedTensor]:
    """Return each tensor that the text gives a shape for, with the one of `names` that its clause has."""
    lines = (line[:2000] for line in text.split("\n") if SHAPE.search(line[:2000]))
    clauses = (clause for line in islice(lines, MOST_LINES_READ) for clause in CLAUSE_END.split(line))
    found = dict.fromkeys(tensor for clause in clauses for tensor in _tensors_in(clause, names))
    return sorted(found, key=lambda tensor: tensor.name is None)[:MOST_TENSORS]


def _tensors_in(clause: str, names: Sequence[str]) -> Iterator[DescribedTensor]:
    dtype = found[1] if (found := DTYPE.search(clause)) else "float32"
    start = 0
    for shape in SHAPE.finditer(clause):
        sizes = [int(size) if size.isdigit() else ANY_SIZE for size in re.findall(SIZE, shape[1])]
        named = [word for word in re.findall(r"\w+", clause[start : shape.end()]) if word in names]
        start = shape.end()
        if prod(sizes) <= MOST_ELEMENTS:
            name = named[-1] if named else None
            yield DescribedTensor(name=name, shape=tuple(sizes), dtype=DTYPES.get(dtype, dtype))
