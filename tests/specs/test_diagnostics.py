"""Where faults are placed, and how they are shown."""

import pytest

from specs import Diagnostic, SpecError
from specs.diagnostics import at_origin, near_miss
from tests.specs.support import INPUTS, fault, faults, file_fault, load, lower, underlined, write


def test_a_mismatch_deep_in_a_base_file_shows_every_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = """
        vars: {d: 8}
        inputs: {x: {type: float, shape: [time, d]}}
        blocks:
          inner:
            args: [x, size]
            graph: {wide: linear(x, size=size)}
            returns: relu(x + wide)
          outer: {args: [x, size], returns: 2 * inner(x, size)}
    """
    write(tmp_path, "base.yaml", base)
    write(tmp_path, "child.yaml", "extends: base.yaml\nvars: {k: 5}\nloss: mean(repeat(outer, x, k, times=3))")
    found = file_fault("child.yaml")
    assert "[batch, time, d=8]" in found.message
    assert "[batch, time, k=5]" in found.message
    assert str(found).splitlines()[1:] == [
        "    7 |     returns: relu(x + wide)",
        "      |                   ^^^^^^^^",
        "      = hint: `x` is [batch, time, d=8]; `wide` is [batch, time, k=5]",
        "base.yaml:8:41: note: in this call of `inner`",
        "    8 |   outer: {args: [x, size], returns: 2 * inner(x, size)}",
        "      |                                         ^^^^^^^^^^^^^^",
        "child.yaml:3:12: note: in this call of `outer`",
        "    3 | loss: mean(repeat(outer, x, k, times=3))",
        "      |            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
    ]
    assert str(found).startswith("base.yaml:7:19: error: ")


@pytest.mark.parametrize(
    "written",
    [
        "x + oops",
        "'x + astype(x, ''int8'') + oops'",
        '"x + astype(x, \\"int8\\") +\\x20oops"',
        "x +\n    x +\n\n      oops",
        '"x + \\\n    x +\n    oops"',
        ">-  # x\n    x +\n    oops",
        "|\n    x +\n      oops",
        "&anchor x + oops",
        "x * ${long_name} + ${long_name} + oops",
        "x + é + oops",
    ],
)
def test_columns_are_exact_however_the_expression_is_written(written):
    assert underlined(fault(f"vars: {{long_name: 1, é: 2}}\ngraph:\n  h: {written}")) == "oops"


def test_a_fault_in_pasted_text_points_at_the_var_and_at_the_paste():
    found = fault("vars: {act: 2 * rleu}\ngraph:\n  h: 1 + ${act}(x)")
    assert (found.line, underlined(found)) == (1, "rleu")
    assert (found.notes[0].line, underlined(found.notes[0])) == (3, "${act}")


def test_all_independent_faults_come_once_in_order():
    text = """
        vars: {d: 1 / 0}
        inputs: {x: {type: float, shape: [3]}, y: lable}
        blocks:
          layer: {args: [x], returns: x + missing}
        graph:
          a: linear(x, size=d)
          b: relu(a) + y + layer(x) + layer(a)
          c: x @ x + nope(b)
          e: linear(b, sise=d)
          e: 1
        loss: cross_entropy(c, y)
        train: {epochs: d, lrr: 1, groups: {a/weight: {lr: 1}}}
    """
    assert [underlined(one) for one in faults(text)] == [
        "1 / 0",
        "lable",
        "missing",
        "x @ x",
        "nope",
        "sise",
        "e",
        "lrr",
    ]


def test_a_fault_in_data_brings_no_false_one_about_axes():
    spec = """
        data: {train: a.txt, window: 0}
        inputs: {text: tokens, next: tokens}
        loss: mean(text == next)
    """
    assert fault(spec).line == 1


def test_a_folder_whose_name_is_not_utf_8_is_named(tmp_path):
    assert "is not UTF-8" in fault("data: {train: a.csv}", folder=tmp_path / "caf\udce9").message


def test_a_fault_of_one_mode_only_is_found():
    assert underlined(fault("graph: {h: x if training else oops}")) == "oops"


def test_nodes_remember_their_line_and_calls():
    entry = lower("blocks:\n  b: {args: [x], returns: exp(x)}\ngraph:\n  h: b(x)").training.entries["h"]
    found = at_origin(entry.value.origin, "it overflows")
    assert (entry.value.origin.entry, entry.value.origin.function) == ("h/returns", "exp")
    assert (underlined(found), underlined(found.notes[0])) == ("exp(x)", "b(x)")


def test_key_paths_lead_as_far_as_the_spec_goes():
    spec = load("inputs:\n  x: {type: features, field: [a, b]}\n  y: label")
    assert underlined(spec.diagnostic(("inputs", "x", "field", 1), "")) == "b"
    assert spec.diagnostic(("inputs", "y", "field"), "").line == 3


def test_rendering_of_data_positions_long_lines_and_wide_characters():
    assert str(Diagnostic("a.csv", 3, 0, "short row")) == "a.csv:3: error: short row"
    assert str(Diagnostic("a.csv", 1, 4, "bad", text="日本,x\x1b")).splitlines()[1:] == [
        "    1 | 日本,x?",
        "      |      ^",
    ]
    _, line, carets = str(Diagnostic("a", 1, 5001, "bad", text="a" * 5000 + "X" + "a" * 5000)).splitlines()
    assert len(line) < 200
    assert line.index("X") == carets.index("^")


def test_a_flood_of_faults_is_cut_short():
    found = faults(INPUTS + "graph:\n" + "".join(f"  h{at}: f{at}(x)\n" for at in range(1000)))
    assert len(found) < 300
    assert str(SpecError(*found)).count("error:") == 50


def test_near_miss():
    assert [near_miss(word, ["lr", "epochs", "Clip"]) for word in ("rl", "epoch", "CLIP", "zebra")] == [
        "lr",
        "epochs",
        "Clip",
        None,
    ]
