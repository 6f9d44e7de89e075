"""The format and the input type `audio`."""

import re
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose

from runner import data
from tests.data.helpers import everything, json_lines, load, make_spec, messages, refusal
from tests.data.media import put, sound, tone

WAV = sound(tone(8000))
NOISE = np.random.default_rng(0).uniform(-1, 1, 40_000)
OGG = sound(NOISE, format="OGG")


def from_folder(folder, files, **options):
    put(folder / "sounds", files)
    inputs = {"audio": {"type": "audio", **options}, "label": "label"}
    return data.load(make_spec(folder, {"format": "audio", "train": "sounds"}, inputs))


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        *(("a.wav", sound(tone(8000), subtype=kind), 1e-4) for kind in ("PCM_16", "PCM_24", "PCM_32", "FLOAT")),
        *(("a.WAV", sound(tone(8000), subtype=kind), 0.02) for kind in ("PCM_U8", "ULAW")),
        ("a.wav", sound(np.stack([2 * tone(8000), 0 * tone(8000)], 1), format="WAVEX", subtype="FLOAT"), 1e-6),
        ("a.wav", WAV[:4] + b"\xff" * 4 + WAV[8:40] + b"\xff" * 4 + WAV[44:], 1e-4),  # written to a pipe
        ("a.wav", WAV + b"LIST" + struct.pack("<I", 4) + b"INFO", 1e-4),
        ("a.wav", sound(tone(8000), format="FLAC"), 1e-4),  # misnamed
        ("a.flac", sound(tone(44_100), 44_100, "FLAC"), 1e-3),
        ("a.ogg", sound(tone(8000), format="OGG"), 0.05),
        ("a.opus", sound(tone(48_000), 48_000, "OGG", "OPUS"), 0.05),
    ],
    ids=range(13),
)
def test_a_tone_is_the_same_however_it_was_saved(tmp_path, name, content, error):
    (samples,) = everything(from_folder(tmp_path, {f"x/{name}": content}, rate=8000))["audio"]
    assert len(samples) == 800
    assert_allclose(samples[100:-100], tone(8000)[100:-100], atol=error)


def test_sounds_keep_their_lengths_at_the_rate_of_the_first(tmp_path):
    dataset = from_folder(tmp_path, {"a/1.wav": WAV, "b/1.wav": sound(tone(16_000, 0.2), 16_000), "b/notes.txt": ""})
    feeds = everything(dataset)
    assert (feeds["time.lengths"].tolist(), feeds["label"].tolist()) == ([800, 1600], [0, 1])
    assert "notes.txt" in messages(dataset)


def test_seconds_pads_and_cuts_with_a_warning(tmp_path):
    dataset = from_folder(tmp_path, {"a/1.wav": WAV, "b/1.wav": sound(tone(8000, 0.2))}, seconds=0.15)
    assert_allclose(everything(dataset)["audio"], [np.pad(tone(8000), (0, 400)), tone(8000, 0.15)], atol=1e-4)
    assert "1 of 2 sounds of `train` are longer than `seconds`" in messages(dataset)


def test_a_table_may_name_hold_or_list_a_sound_beside_text(tmp_path):
    put(tmp_path, {"clips/a.wav": WAV})
    listed = {"array": tone(16_000).tolist(), "sampling_rate": 16_000}
    rows = [{"x": x, "text": "a b"} for x in ("clips\\a.wav", tone(8000).tolist(), listed)]
    feeds = everything(load(tmp_path, "t.jsonl", json_lines(rows), {"x": "audio", "text": "tokens"}))
    assert_allclose(feeds["x"][:, 100:-100], [tone(8000)[100:-100]] * 3, atol=1e-3)
    assert (feeds["samples.lengths"].tolist(), feeds["time.lengths"].tolist()) == ([800] * 3, [2] * 3)

    pyarrow.parquet.write_table(pyarrow.table({"x": [{"bytes": WAV, "path": "gone.wav"}]}), tmp_path / "t.parquet")
    held = everything(data.load(make_spec(tmp_path, {"train": "t.parquet"}, {"x": "audio"})))
    assert_allclose(held["x"], [tone(8000)], atol=1e-4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WAV[:1000], "cut short"),
        (WAV[:20], "damaged"),
        (b"", "damaged"),
        (sound(NOISE, format="FLAC")[:30_000], "cut short"),
        (OGG[: len(OGG) // 2], "cut short"),
        (OGG[:9000] + bytes(50) + OGG[9050:], "damaged"),
        (sound(np.zeros(0)), "no samples"),
        (sound([0.0, np.nan], subtype="FLOAT"), "not finite"),
        (sound(tone(8000), format="AIFF"), "it is AIFF"),
        (sound(tone(8000), format="RF64")[:1000], "cut short"),
        (sound(tone(8000) * 2**15, subtype="FLOAT"), "as large as 16,384"),
    ],
    ids=range(11),
)
def test_a_damaged_sound_is_refused_at_its_line(tmp_path, content, cause):
    put(tmp_path, {"good.wav": WAV, "bad.wav": content})
    found = refusal(load, tmp_path, "t.csv", "x,y\ngood.wav,a\nbad.wav,b\n", {"x": "audio"})
    assert (found.line, "cannot read the sound bad.wav" in found.message, cause in found.message) == (3, True, True)


def test_a_changed_sound_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.data.cache.keys.SLOW_BYTES", 0)
    for hertz in (440, 880):
        dataset = from_folder(tmp_path, {"a/1.wav": sound(tone(8000, hertz=hertz))})
        assert_allclose(everything(dataset)["audio"], [tone(8000, hertz=hertz)], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "call", "own"),
    [
        ("rate: 4000", "sound, rate=8000", 4000),
        ("seconds: 0.1", "2 * sound - mean(sound, axis=1, keepdims=true), rate=16000", 8000),
        ("", "sound, rate=16000", 8000),
        ("", "sound, rate=8000", None),
        ("", "sound[:, ::2], rate=4000", None),
    ],
)
def test_a_spectrogram_needs_the_rate_of_its_sound(runner, tmp_path, options, call, own):
    put(tmp_path, {"sounds/a/1.wav": WAV})
    (tmp_path / "s.yaml").write_text(f"""\
data: {{format: audio, train: sounds}}
inputs: {{sound: {{type: audio, field: audio, {options}}}}}
graph:
  bands: spectrogram({call}, size=64, hop=64, mels=4)
  y: linear(mean(bands, axis=-1), size=1)
loss: mean(y)
train: {{steps: 1}}
""")
    runner("check", "s.yaml", status=2 if "rate" in options else 0)  # it reads no sound
    error = runner("train", "s.yaml", status=2 if own else 0).err
    assert not own or re.search(f"s.yaml:4:10: error: .* `sound` has {own} samples a second", error)
