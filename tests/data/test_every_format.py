"""What holds of every format. Each needs a row in `samples.py`."""

import gzip
import json
from pathlib import Path

import pytest

import specs
from runner import data
from runner.data import Prediction, text_files
from runner.data.sources import File
from specs.settings.data import FORMATS
from tests.data.helpers import refusal, values_of, write
from tests.data.samples import SAMPLES

IN_FILES = [name for name in FORMATS if name not in ("inline", "images", "audio")]
IN_TEXT = [name for name, kind in FORMATS.items() if "encoding" in kind.model_fields]


def read(spec):
    dataset = data.load(spec)
    return {name: values_of(dataset, name) for name in spec.inputs}


def numbers(batch):
    return {"n": Prediction(batch.feeds["run.examples"])}


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_checked_read_and_predicted_for(tmp_path, format):
    spec = (sample := SAMPLES[format]).spec(tmp_path)
    assert spec.data.format == format
    assert specs.lower(spec).evaluation.inputs.keys() >= sample.inputs.keys()
    assert read(spec) == sample.values
    dataset, output = data.load(spec), tmp_path / "out.jsonl"
    data.predict_files(spec, dataset.encoders, [tmp_path / sample.name], [], numbers, output)
    found = [json.loads(line)["n"] for line in output.read_bytes().splitlines()]
    assert found == list(range(len(dataset.splits["train"])))


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_and_its_options_are_documented(format):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    row = page.partition("## Formats")[2].partition(f"\n| `{format}` |")[2].partition("\n")[0]
    assert row, "the table of formats in docs/data.md needs a row"
    common = FORMATS["parquet" if "windows and groups" in row else "inline"].model_fields
    assert [name for name in FORMATS[format].model_fields if name not in common and f"`{name}`" not in row] == []


@pytest.mark.parametrize("format", IN_FILES)
def test_a_file_may_be_compressed_but_not_empty_or_a_pointer(tmp_path, format):
    spec, path = SAMPLES[format].spec(tmp_path), tmp_path / SAMPLES[format].name
    write(path, gzip.compress(path.read_bytes()))
    assert read(spec) == SAMPLES[format].values
    for content, causes in [("", ("empty", "no examples")), ("version https://git-lfs.github.com/spec/v1\n", ["LFS"])]:
        found = refusal(data.load, write(path, content) and spec)
        assert (found.path, any(cause in found.message for cause in causes)) == (str(path), True)


@pytest.mark.parametrize("format", IN_TEXT)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\n"), ("cp1252", "\r")])
def test_text_in_any_encoding_and_with_any_line_ends(tmp_path, format, encoding, end):
    spec = (sample := SAMPLES[format]).spec(tmp_path)
    write(tmp_path / sample.name, sample.content.replace("\n", end).encode(encoding))
    assert read(spec) == sample.values


@pytest.mark.parametrize("format", IN_TEXT)
def test_the_limit_on_a_line_holds_in_training_evaluation_and_prediction(tmp_path, monkeypatch, format):
    spec = (sample := SAMPLES[format]).spec(tmp_path)
    encoders, path = data.load(spec).encoders, write(tmp_path / sample.name, sample.content + "a" * (2**20 + 1))
    monkeypatch.setattr("specs.text.MAX_LINE", 2**20)
    for found in (
        refusal(data.load, spec),
        refusal(data.load_files, spec, encoders, [path]),
        refusal(data.predict_files, spec, encoders, [path], [], numbers, tmp_path / "out.jsonl"),
    ):
        assert found.message == "the line is longer than the limit of 1 MiB"
        assert found.line == sample.content.count("\n") + 1
    assert not (tmp_path / "out.jsonl").exists()


def test_a_line_may_have_64_mebibytes():
    longest = b"a" * (2**26 - 1) + b"\n"
    lines = text_files.TextFile(File("long", longest + b"a" + longest), "ascii", []).lines()
    assert len(next(lines)[1]) == 2**26
    assert str(refusal(next, lines)) == "long:2: error: the line is longer than the limit of 64 MiB"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.txt".ljust(257, b"\0") + b"ustar\x0000", "not text: its type is application/x-tar"),
        (
            gzip.compress(gzip.compress(b"Dogs bark, and cats do not.", mtime=0)),
            "not text: its type is application/gzip",
        ),
        (b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n", "not text: its type is application/pdf"),
        (rb"{\rtf1\ansi a b}", "not plain text: it is an RTF document"),
    ],
    ids=range(4),
)
def test_other_files_are_not_taken_for_running_text(tmp_path, content, cause):
    spec = SAMPLES["text"].spec(tmp_path)
    write(tmp_path / "a.txt", content)
    assert refusal(data.load, spec).message == f"the file is {cause}"
