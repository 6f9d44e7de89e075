"""Whole commands on treebanks: what `evaluate` reports is what a scorer finds in the file that `predict` writes."""

import random
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

SPEC = """
data: {train: train.conllu, test: test.conllu}
inputs:
  words: {type: tokens, field: form}
  letters: {type: chars, field: form}
  lemma: {type: edit_trees, min_count: 2}
  ner: {type: tags, field: misc.NER}
  head: heads
  deprel: tags
parameters:
  root: {shape: [4]}
lookups:
  table: {rows: words.vocab_size, shape: [4], init: normal}
  letter_table: {rows: letters.vocab_size, shape: [4], init: normal}
graph:
  h: table[words] + sum(letter_table[letters], axis=2)
  rules: linear(h, size=lemma.vocab_size)
  entities: linear(h, size=ner.vocab_size)
  arcs: h @ with_root(h, root).T
  tree: mst(arcs)
  relations: linear(h, size=deprel.vocab_size)
loss:
  tags: cross_entropy(rules, lemma) + cross_entropy(entities, ner)
  tree: cross_entropy(arcs, head) + cross_entropy(relations, deprel)
metrics:
  lemma: accuracy(rules, lemma)
  whole: exact_match(rules, lemma)
  by_id: accuracy(argmax(rules, axis=-1), lemma)
  spans: span_f1(entities, ner)
  uas: uas(tree, head)
  las: las(tree, head, relations, deprel)
outputs: {lemma: rules, ner: entities, head: tree, deprel: relations}
train: {steps: 2, batch: {tokens: 60}}
"""


def treebank(seed, relations, types):
    """Words over two letters, so that several trees often give one lemma."""
    draw, lines = random.Random(seed), []
    for _ in range(60):
        for number in range(1, draw.randint(2, 5)):
            form = "".join(draw.choices("ab", k=draw.randint(2, 4)))
            lemma = draw.choice([form, form[1:], form[:-1], form + "a", "b" + form, draw.choice("cdefghijklmnop")])
            tag = draw.choice(["O", *(f"{prefix}-{kind}" for prefix in "BI" for kind in types)])
            cells = (
                number,
                form,
                lemma,
                "_",
                "_",
                "_",
                draw.randrange(number),
                draw.choice(relations),
                "_",
                f"NER={tag}",
            )
            lines.append("\t".join(map(str, cells)))
        lines.append("")
    return "\n".join(lines) + "\n"


def sentences(text):
    return [[line.split("\t") for line in block.split("\n")] for block in text.strip().split("\n\n")]


def spans(parsed):
    """As conlleval finds them: an I that continues nothing opens one."""
    tags = ["".join(word[9][4] + word[9][-1] for word in sentence) for sentence in parsed]
    return {
        (row, *span.span(), span[1])
        for row, text in enumerate(tags)
        for span in re.finditer(r"[BI]([XYZ])(I\1)*", text)
    }


def share(matches):
    return pytest.approx(np.mean(list(matches)), abs=1e-6)


@pytest.fixture
def project():
    Path("train.conllu").write_text(treebank(0, ["nmod", "nmod:poss", "obl:tmod"], "X"))
    Path("test.conllu").write_text(treebank(1, ["nmod", "nmod:poss", "obl:tmod", "nmod:new", "obl", "nmod"], "XXXYZ"))
    Path("parser.yaml").write_text(SPEC)
    return "parser.yaml"


def test_metrics_are_those_of_the_predicted_file(runner, project):
    ours = runner("train", project, "--out", "run", "--json").json["test"]
    text = Path("test.conllu").read_text()
    Path("blank.conllu").write_text(re.sub(r"(?m)^(\d\t\w+).*", r"\1" + "\t_" * 8, text))
    Path("train.conllu").unlink()
    gold, found = sentences(text), sentences(runner("predict", "run", "blank.conllu").out)
    pairs = [list(zip(*one, strict=True)) for one in zip(gold, found, strict=True)]
    words = [pair for sentence in pairs for pair in sentence]

    assert 0 < ours["lemma"] == share(a[2] == b[2] for a, b in words)
    assert 0 < ours["whole"] == share(all(a[2] == b[2] for a, b in sentence) for sentence in pairs)
    assert ours["uas"] == share(a[6] == b[6] for a, b in words)
    assert 0 < ours["las"] == share(a[6] == b[6] and a[7].split(":")[0] == b[7].split(":")[0] for a, b in words)
    wanted, claimed = spans(gold), spans(found)
    assert 0 < ours["spans"] == pytest.approx(2 * len(wanted & claimed) / (len(wanted) + len(claimed)))

    by_id = runner("predict", "run", "blank.conllu", "--set", "outputs.lemma=argmax(rules, axis=-1)").out
    lemmas = [word[2] for sentence in sentences(by_id) for word in sentence]
    assert lemmas != [b[2] for _, b in words]
    assert ours["by_id"] == share(a[2] == lemma for (a, _), lemma in zip(words, lemmas, strict=True))


def test_a_sentence_too_long_for_mst_is_refused_at_its_line(runner, project):
    words = (f"{number}\ta\ta\t_\t_\t_\t{number - 1}\tnmod\t_\tNER=O\n" for number in range(1, 2002))
    Path("long.conllu").write_text("# too long\n" + "".join(words))
    said = "long.conllu:2:3: error: the sentence has 2,001 words, and `mst` has a limit of 2,000"
    assert said in runner("train", project, "--out", "run", "--set", "data.test=long.conllu", status=2).err
    assert not Path("run").exists()
    runner("train", project, "--out", "run")
    for command in ("evaluate", "predict"):
        assert said in runner(command, "run", "long.conllu", status=2).err
    assert "\n2001\ta\t" in runner("predict", "run", "long.conllu", "--set", "outputs.head=null").out


def test_checks_need_no_data(runner):
    Path("parser.yaml").write_text(SPEC)
    assert "[batch, time, char]" in runner("check", "parser.yaml").out
    assert runner("gradcheck", "parser.yaml", "--synthetic", "--json").json["passed"]
    assert "as `mst` gives" in runner("check", "parser.yaml", "--set", "outputs.head=h[:, 0]", status=2).err
    sliced = "metrics.lemma=accuracy(rules[:, 1:], lemma[:, 1:])"
    assert "needs `lemma` unsliced" in runner("check", "parser.yaml", "--set", sliced, status=2).err


def test_word_vectors_start_a_lookup(runner, project, tmp_path, monkeypatch):
    Path("v.txt").write_text("ab 10 20 30 40\nother 0 0 0 0\nBA -10 -20 -30 -40\n")
    Path(project).write_text(SPEC.replace("init: normal}", """frozen: true, init: 'vectors("v.txt", words)'}""", 1))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    said = runner("train", tmp_path / project, "--out", "run").err
    with h5py.File("run/best.h5") as file:
        rows = dict(zip(file["inputs/words/tokens"].asstr(), file["parameters/table"][()], strict=True))
    assert f"has vectors for 2 of the {len(rows) - 1} words of `words`" in said
    assert rows.pop("ab").tolist() == (-rows.pop("ba")).tolist() == [10, 20, 30, 40]
    assert np.std(list(rows.values())) == pytest.approx(750**0.5, rel=0.25)
    assert str(tmp_path / "v.txt") in Path("run/spec.yaml").read_text()

    (tmp_path / "v.txt").write_text("other 0 0 0 0\n")
    assert "none of the 1 words" in runner("train", tmp_path / project, status=2).err
    (tmp_path / "v.txt").unlink()
    assert "there is no file" in runner("train", tmp_path / project, status=2).err
    runner("predict", "run", tmp_path / "test.conllu")
    for setting in ("parameters.root.init=vectors('v.txt', words)", "lookups.table.init=vectors('v.txt', head)"):
        assert "`vectors` needs" in runner("check", tmp_path / project, "--set", setting, status=2).err
