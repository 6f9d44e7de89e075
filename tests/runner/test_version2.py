"""Files that format version 2 wrote must work for good, with no hub and none of the files that they were made from.

If a test here fails, mend the code. The files and the recorded outputs are never made again.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from tokenizers import Tokenizer

from engine.core.errors import EngineError
from runner.files import hdf5
from specs.pretrained import hub
from tests.fixtures.version1.record import lines_of
from tests.fixtures.version2.record import GENERATE, PALETTE, PREDICTIONS, STOPPED
from tests.runner.projects import ROOT, log, sets
from tests.runner.test_version1 import about, known

FIXTURES = ROOT / "tests/fixtures/version2"
RECORDED = json.loads((FIXTURES / "recorded.json").read_bytes())


@pytest.fixture(autouse=True)
def _project_without_a_hub(tmp_path, monkeypatch):
    def download(source, repository, revision, name, witnesses):
        raise EngineError(f"{name} of {source} is in no cache, and there is no network")

    monkeypatch.setattr(hub, "_download", download)
    shutil.copytree(FIXTURES / "project", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_model_predicts_as_it_did(runner, name):
    runner("predict", *PREDICTIONS[name], "-o", "found.jsonl")
    assert lines_of("found.jsonl") == about(RECORDED["predictions"][name])


@pytest.mark.parametrize("name", STOPPED)
def test_a_run_resumes_to_the_metrics_of_one_that_never_stopped(runner, name):
    shutil.rmtree("folds")  # which `orders` started from
    result = runner("train", f"{name}.yaml", "--out", name, "--resume", "--json")
    assert "from step 7" in result.err
    summary, lines = RECORDED["runs"][name]["summary"], RECORDED["runs"][name]["log"]
    if "builds the metrics differently" in result.err:  # then the line of step 8 has its own step's metrics alone
        lines = [
            known(line, ["step", "loss"]) if (line["step"], line["split"]) == (8, "train") else line for line in lines
        ]
    assert known(result.json, summary) == about(summary)
    assert [known(found, line) for found, line in zip(log(name), lines, strict=True)] == about(lines)


def test_the_best_adapters_are_joined_to_the_frozen_weights(runner):
    saved = hdf5.read(Path("answers/last.h5"))
    assert 0 < sum("/best/parameters/" in path for path in saved) < sum(x.startswith("parameters/") for x in saved)
    runner("train", "answers.yaml", "--out", "answers", "--resume", *sets("train.steps=7"))
    best = max(log("answers", "valid"), key=lambda line: line["loss"])
    assert best["step"] < 7
    assert runner("evaluate", "answers", "other-questions.jsonl", "--json").json["loss"] == about(best["loss"])


def test_a_language_model_generates_as_it_did_and_exports_its_tokenizer(runner):
    assert runner(*GENERATE).json == RECORDED["generated"]
    runner("export", "answers/last.h5", "-o", "exported", "--format", "transformers")
    assert json.loads(Path("exported/tokenizer_config.json").read_bytes())["eos_token"] == "</s>"
    assert Tokenizer.from_file("exported/tokenizer.json").encode(" cat").tokens == ["<s>", "Ġcat"]


def test_masks_are_written_in_the_palette_of_training(runner):
    runner("predict", *PREDICTIONS["media"], "-o", "masks/")
    with Image.open("masks/picture0.png") as mask:
        assert mask.getpalette()[: len(PALETTE)] == PALETTE
        assert list(mask.tobytes()) == [x for row in RECORDED["predictions"]["media"][0]["region"] for x in row]


def test_a_held_out_fraction_is_recognised(runner):
    evaluate = ["evaluate", "orders/last.h5", "--split", "valid", "--json", *sets("data.train=orders.csv")]
    assert runner(*evaluate).json == about(RECORDED["evaluated"])
    assert "no longer" in runner(*evaluate, *sets("data.seed=1"), status=2).err


def test_a_sweep_of_folds_goes_on_from_its_journal(runner):
    found = runner("sweep", "folds.yaml", "--out", "folds", "--json").json
    assert (found["finished"], found["best"]) == (2, RECORDED["sweep"])
    journal = Path("folds/optuna.journal")
    journal.write_bytes(journal.read_bytes().replace(b'"version":2', b'"version":99'))
    assert "by a newer Gradspec" in runner("sweep", "folds.yaml", "--out", "folds", status=2).err


def test_compare_and_report_read_the_folders(runner):
    rows = runner("compare", "folds", *STOPPED, "--json").json["rows"]
    assert sorted(run["state"] for row in rows for run in row["runs"]) == 2 * ["finished"] + 5 * ["unfinished"]
    runner("report", "folds", "trees")
    assert "books/accuracy" in Path("report.html").read_text("utf-8")


def paths_in(folder):
    """The kinds of dataset in a version's files, without the names that a spec chooses."""
    chosen = r"^(parameters|state)/|/(parameters|slots|counts|decay|carried|totals|rows|examples|sources)/"
    paths = {path for file in folder.rglob("*.h5") for path in hdf5.read(file) if not re.search(chosen, path)}
    return {re.sub("^held_out/.*", "held_out/SPLIT", re.sub("^inputs/.*/", "inputs/INPUT/", x)) for x in paths}


def test_the_files_hold_every_documented_addition_and_no_other():
    section = (ROOT / "docs/files.md").read_text("utf-8").partition("### Versions")[2].partition("\n#")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    documented = {path for cell in cells for path in re.findall("`/(.*?)`", cell)}
    assert paths_in(FIXTURES) - paths_in(FIXTURES.with_name("version1")) == documented
