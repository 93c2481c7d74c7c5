"""What users rely on is still there. `python tests/surface.py` pins what has been added."""

import surface
import turnout


def test_nothing_pinned_has_changed():
    assert surface.broken(surface.PINNED.read_text().splitlines(), surface.lines()) == []


def test_a_renamed_argument_shows(monkeypatch):
    before = surface.lines()
    monkeypatch.setattr(turnout, "merge_attention", lambda a, second, *, out=None, extra=0: None)
    assert surface.broken(before, surface.lines()) == ["turnout.merge_attention(0: first)"]


def test_swapped_fields_show_and_added_ones_do_not():
    before = surface.declarations("struct Options { int a = 0; float b; }; void run(int a);")
    added = surface.declarations(
        "struct Options { int a = 0; float b; bool c; }; void run(int a, int b = 0);"
    )
    swapped = surface.declarations("struct Options { float b; int a = 0; }; void run(int a);")
    assert surface.broken(before, added) == []
    assert surface.broken(before, swapped) == ["float b"]
