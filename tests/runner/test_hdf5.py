"""The container: what plain h5py sees, and what is refused."""

import errno
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from engine.core.parameters import Collection
from engine.nn import init
from runner.errors import RunnerError
from runner.files import atomic, hdf5
from runner.files.model import ModelFile
from runner.files.names import check_names

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def path():
    ModelFile("name: café\n", {"h/weight": WEIGHTS}, {"text/tokens": ["", "né", "b c"]}).write(Path("model.h5"))
    return Path("model.h5")


def test_plain_h5py_reads_it(path):
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"format": "gradspec", "version": 2}
        assert list(file) == ["epoch", "inputs", "parameters", "spec", "state", "step"]
        assert file["spec"].asstr()[()] == "name: café\n"
        assert file["inputs/text/tokens"].asstr()[:].tolist() == ["", "né", "b c"]
        assert file["parameters/h/weight"].fletcher32
        np.testing.assert_array_equal(file["parameters/h/weight"], WEIGHTS, strict=True)


def test_no_time_is_stored(path):
    with h5py.File(path) as file:
        names = ["/"]
        file.visit(names.append)
        assert {h5py.h5g.get_objinfo(file.id, name.encode()).mtime for name in names} == {0}


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 400_001), (1_100_001,)])
def test_arrays_of_any_shape_come_back(shape):
    array = np.asarray(np.random.default_rng(0).normal(size=shape))
    hdf5.write(Path("a.h5"), {"a": array})
    np.testing.assert_array_equal(hdf5.read(Path("a.h5"))["a"], array, strict=True)
    assert Path("a.h5").stat().st_size < array.nbytes * 1.01 + 10_000


def test_a_vocabulary_of_a_million_words():
    words = [f"w{number}" for number in range(1_000_000)] + ["long" * 50_000]
    ModelFile("", {}, {"text/tokens": words}).write(Path("big.h5"))
    assert ModelFile.read(Path("big.h5")).inputs["text/tokens"] == words


def test_every_flipped_byte_is_refused(path):
    good = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for at, byte in enumerate(good):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << at % 8]), at)
            with pytest.raises(RunnerError, match="is damaged"):
                hdf5.read(path)
            os.pwrite(file.fileno(), bytes([byte]), at)


@pytest.mark.parametrize("length", [0, 5, 20, 100, 3000, -200, -40, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(RunnerError, match=r"is damaged|not a model file"):
        hdf5.read(path)


def test_a_deliberate_edit_loads_and_arrays_keep_their_own_checksum(path):
    with h5py.File(path, "r+") as file:
        file["parameters/h/weight"][...] = WEIGHTS + 1
    np.testing.assert_array_equal(ModelFile.read(path).parameters["h/weight"], WEIGHTS + 1)
    path.write_bytes(path.read_bytes().replace((WEIGHTS + 1).tobytes(), WEIGHTS.tobytes()))
    with pytest.raises(RunnerError, match="is damaged"):
        ModelFile.read(path)


def _virtual(file):
    layout = h5py.VirtualLayout((3,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "x", (3,))
    file.create_virtual_dataset("parameters/x", layout)


def _set(name, value):
    return lambda file: file.__setitem__(name, value)


def _create(*arguments, **options):
    return lambda file: file.create_dataset("parameters/x", *arguments, **options)


EDITS = {
    "external link": (_set("parameters/x", h5py.ExternalLink("other.h5", "/x")), "/parameters/x is a link"),
    "soft link": (_set("parameters/x", h5py.SoftLink("/spec")), "is a link"),
    "cycle": (lambda file: file.__setitem__("parameters/x", file["parameters"]), "is a link"),
    "external storage": (_create((3,), "f4", external=[("other.bin", 0, 12)]), "outside the file"),
    "virtual storage": (_virtual, "outside the file"),
    "four terabytes": (_create((10**6, 10**6), "f4", chunks=(10, 10)), "declares 4,000,000,0.* in /parameters/x"),
    "huge chunk": (_create((1,), "f4", chunks=(10**8,), maxshape=(None,)), "declares"),
    "compressed": (_create(data=np.zeros(100), compression="gzip"), "compressed"),
    "unwritten text": (_create((10**9,), h5py.string_dtype()), "not stored in one piece"),
    "references": (_create((1,), h5py.ref_dtype), "neither numbers nor"),
    "named type": (_set("parameters/x", np.dtype("f4")), "neither a group nor a dataset"),
    "newer": (lambda file: file.attrs.modify("version", 3), "version 3, but .* up to 2"),
    "no version": (lambda file: file.attrs.create("version", "one"), "no valid version"),
    "no spec": (lambda file: file.__delitem__("spec"), "no /spec"),
}


@pytest.mark.parametrize(("edit", "message"), EDITS.values(), ids=EDITS)
def test_what_no_model_file_holds_is_refused_unread(path, monkeypatch, edit, message):
    with h5py.File(path, "r+") as file:
        edit(file)
    if message != "no /spec":
        monkeypatch.setattr(hdf5, "_load", lambda dataset: pytest.fail("a dataset was read"))
    with pytest.raises(RunnerError, match=message):
        ModelFile.read(path)


def test_a_string_that_declares_gigabytes_is_refused(path):
    with h5py.File(path, "r+") as file:
        offset = file["spec"].id.get_offset()
        file.attrs["edited"] = True
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), (2**31).to_bytes(4, "little"), offset)
    with pytest.raises(RunnerError, match=r"declares 2,147,48.* in /spec"):
        hdf5.read(path)


def _empty_object(data):
    return data.index(b"GCOL") + 16, bytes(16)


def _chunk_of_no_bytes(data):
    return data.index(b"TREE\1") + 24, bytes(4)


def _no_chunk(data):
    return data.index(b"TREE\1") + 6, bytes(2)


def _text_of_no_known_kind(data):
    return data.index(b"format\0") + 9, b"\x09"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_empty_object, "has an impossible length"),
        (_chunk_of_no_bytes, "parts of /x are absent or cut short"),
        (_no_chunk, "parts of /x are absent or cut short"),
        (_text_of_no_known_kind, "lacks the attribute format"),
    ],
)
def test_damage_on_which_the_library_hangs_crashes_or_reads_zeros_is_refused(damage, message):
    with h5py.File("copy.h5", "w", libver="earliest") as file:  # whose structure has no checksums
        file.attrs.update(format="gradspec", version=1)
        file.create_dataset("x", data=WEIGHTS, fletcher32=True)
    at, new = damage(data := Path("copy.h5").read_bytes())
    Path("copy.h5").write_bytes(data[:at] + new + data[at + len(new) :])
    with pytest.raises(RunnerError, match=message):
        hdf5.read(Path("copy.h5"))


def test_what_only_looks_like_a_heap_is_read():
    held = {"bytes": np.frombuffer(b"GCOL\1\0\0\0" + b"\7" * 32, np.uint8), "words": ["GCOL\1"] * 99}
    hdf5.write(Path("a.h5"), held)
    np.testing.assert_equal(hdf5.read(Path("a.h5")), held)


def test_other_files_are_refused():
    with h5py.File("foreign.h5", "w") as file:
        file["weights"] = WEIGHTS
    Path("notes.txt").write_text("not a model")
    for name, message in {"foreign.h5": "not a Gradspec model", "notes.txt": "not HDF5", "gone.h5": "No such"}.items():
        with pytest.raises(RunnerError, match=message):
            hdf5.read(Path(name))


def test_a_reader_keeps_its_file_during_a_save(path):
    with h5py.File(path) as reader:
        ModelFile("", {"h/weight": WEIGHTS * 2}, {}).write(path)
        np.testing.assert_array_equal(reader["parameters/h/weight"], WEIGHTS)
        np.testing.assert_array_equal(ModelFile.read(path).parameters["h/weight"], WEIGHTS * 2)


def test_a_save_waits_for_a_reader_where_one_blocks_the_rename(path, monkeypatch):
    replace, refusals = os.replace, [PermissionError(errno.EACCES, "in use")]

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(atomic, "_READER_SECONDS", 60)
    ModelFile("new", {}, {}).write(path)
    assert (ModelFile.read(path).spec, refusals) == ("new", [])


def test_a_file_system_that_cannot_sync_is_written_all_the_same(path, monkeypatch):
    def unsupported(descriptor):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", unsupported)
    ModelFile("new", {}, {}).write(path)
    assert ModelFile.read(path).spec == "new"


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunnerError, match=r"cannot write model\.h5: No space left"):
        ModelFile("", {}, {}).write(path)
    assert path.read_bytes() == before
    assert os.listdir() == ["model.h5"]


@pytest.mark.parametrize("names", [["a", "a/weight"], ["a//b"], ["./a"], ["a\0b"]])
def test_names_that_hdf5_cannot_hold(names):
    collection = Collection()
    for name in names:
        collection.declare_state(name, [1], init.zeros())
    with pytest.raises(RunnerError, match="name"):
        check_names(collection)
