"""Splitting the change to a function into single statements and conditions."""

from workers.follow_ups.cause.changes import Changes
from workers.follow_ups.cause.definitions import SourceFile
from workers.follow_ups.cause.pieces import pieces_of

BASE = """\
def call(self, args):
    size = len(args)
    for each in args:
        if each.shape != size:
            refuse("resized")
    log(size)
    return size
"""
# The body has moved under an `else`, which changes every line.
DONOR = '''\
def call(self, args):
    if self.dispatches:
        return dispatch(args)
    else:
        size = len(args)
        for each in args:
            if each.is_input and each.shape != size:
                refuse("resized")
            elif each.is_view:
                refuse("""a view,
of an input""")
        return size
'''


def changes_by_piece(base, donor):
    changes = Changes(lambda file: SourceFile(base), lambda file: SourceFile(donor))
    diffs = [changes.diff(frozenset([piece])) for piece in pieces_of("a.py", ("call", 0), changes)]
    return [[line for line in diff.splitlines()[2:] if line[0] in "+-"] for diff in diffs]


def test_a_block_that_was_only_indented_is_no_change():
    assert changes_by_piece(BASE, DONOR) == [
        ["+    if self.dispatches:", "+        return dispatch(args)"],
        ["-        if each.shape != size:", "+        if each.is_input and each.shape != size:"],
        ["+        elif each.is_view:", '+            refuse("""a view,', '+of an input""")'],
        ["-    log(size)"],
    ]


def test_pieces_are_indented_for_the_base():
    assert changes_by_piece(DONOR, BASE)[-1] == ["+        log(size)"]
