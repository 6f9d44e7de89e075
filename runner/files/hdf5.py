"""The container of a model file: arrays and strings by path, in HDF5 with a checksum footer.

HDF5's own checksums cover its structure and (with fletcher32) arrays, but not strings. So a footer, one line of text
with the SHA-256 of all that precedes it, follows the end of the HDF5 data, where other readers never look. It is
checked before the HDF5 library sees a byte. The library drops it when it edits a file, so deliberate edits still load.
"""

import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import h5py
import numpy as np

from engine.core.tensor import Array
from runner.errors import RunnerError
from runner.files import hdf5_heaps
from runner.files.atomic import replacing
from runner.files.guarded import GuardedFile, guarded

# Version 2 only adds to version 1. The number keeps out 0.1, which would misread a spec that has `tag == "O"`.
FORMAT, VERSION = "gradspec", 2
Value: TypeAlias = Array | str | list[str]

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FOOTER = b"gradspec sha256 "
_FOOTER_SIZE = len(_FOOTER) + 64 + 1
_CHUNK_BYTES = 1 << 22
_FLETCHER_BYTES = 4


def write(path: Path, contents: Mapping[str, Value], groups: Sequence[str] = ()) -> None:
    """Writes `contents`, and `groups` even if they are empty. Equal contents give equal bytes."""
    with replacing(path) as target:
        if target.readable():
            _write(target, contents, groups)
        else:  # a pipe or a device
            with tempfile.TemporaryFile() as copy:
                _write(copy, contents, groups)
                copy.seek(0)
                shutil.copyfileobj(copy, target)


def _write(target: BinaryIO, contents: Mapping[str, Value], groups: Sequence[str]) -> None:
    with guarded(target.fileno()) as guard, h5py.File(guard, "w", libver=("v110", "v110")) as file:
        file.attrs["format"], file.attrs["version"] = FORMAT, VERSION
        for name in groups:
            file.create_group(name)
        for name in sorted(contents):
            _store(file, name, contents[name], guard)
    target.write(_footer(target, os.fstat(target.fileno()).st_size))


def _footer(handle: BinaryIO, size: int) -> bytes:
    """Reads the first `size` bytes of a file, and returns the footer that belongs after them."""
    digest = hashlib.sha256()
    handle.seek(0)
    while size > 0 and (block := handle.read(min(size, _CHUNK_BYTES))):
        digest.update(block)
        size -= len(block)
    return _FOOTER + digest.hexdigest().encode() + b"\n"


def _store(file: h5py.File, name: str, value: Value, guard: GuardedFile) -> None:
    if isinstance(value, str | list):
        shape = () if isinstance(value, str) else (len(value),)
        file.create_dataset(name, shape, h5py.string_dtype(), value, track_times=False)
    elif value.ndim and value.size:
        chunks = _chunks(value)
        dataset = file.create_dataset(name, value.shape, value.dtype, chunks=chunks, fletcher32=True, track_times=False)
        for part in dataset.iter_chunks():  # one at a time, so that little is held in memory after a failure
            dataset[part] = value[part]
            guard.check()
    else:
        file.create_dataset(name, data=value, track_times=False)


def _chunks(array: Array) -> tuple[int, ...]:
    """Chooses equal chunks of a few megabytes, of whole rows where those are small enough."""
    chunks = list(array.shape)
    for axis, size in enumerate(array.shape):
        pieces = math.ceil(math.prod(chunks) * array.itemsize / _CHUNK_BYTES)
        chunks[axis] = math.ceil(size / pieces)
    return tuple(chunks)


def read(path: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Value]:
    """Reads the wanted datasets. Nothing is read until the whole file has been checked."""
    try:
        if path.exists() and not path.is_file():
            raise RunnerError(f"{path} is not a model file")
        # One handle serves throughout, so a trainer may replace the file meanwhile.
        handle = path.open("rb")
    except OSError as error:
        raise RunnerError(f"cannot read {path}: {error.strerror}") from error
    with handle:
        size = os.fstat(handle.fileno()).st_size
        _check_footer(path, handle, size)
        try:
            with h5py.File(handle, "r") as file:
                if file.id.get_create_plist().get_sizes() != (8, 8):
                    raise RunnerError(f"{path} is HDF5, but not a Gradspec model: its addresses are not of 8 bytes")
                hdf5_heaps.check(handle, size)
                _check_format(path, file)
                datasets = dict(_datasets(path, file))
                _check_sizes(path, {name: _declared_bytes(x, handle, size) for name, x in datasets.items()}, size)
                return {name: _load(found) for name, found in datasets.items() if is_wanted(name)}
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:  # h5py raises them all
            raise RunnerError(f"{path} is damaged: {error}") from error


def _check_footer(path: Path, handle: BinaryIO, size: int) -> None:
    head = handle.read(36)
    handle.seek(max(size - _FOOTER_SIZE, 0))
    if (tail := handle.read()).startswith(_FOOTER):
        if tail != _footer(handle, size - _FOOTER_SIZE):
            raise RunnerError(f"{path} is damaged: its contents do not match its checksum")
    elif not head.startswith(SIGNATURE):
        raise RunnerError(f"{path} is not a model file: it is {'not HDF5' if head else 'empty'}")
    elif head[8:10] == b"\x03\x08":  # the superblock that we write, which says at byte 28 where the data ends
        end = int.from_bytes(head[28:], "little")
        if size != end:
            raise RunnerError(f"{path} is damaged: it is truncated, or its checksum is broken")


def _attribute(file: h5py.File, name: str) -> Any:
    """Reads an attribute only if it is an integer or text, since the library may crash on a corrupt type."""
    if name not in file.attrs or (found := file.attrs.get_id(name)).shape != ():
        return None
    if found.get_type().get_class() not in (h5py.h5t.INTEGER, h5py.h5t.STRING):
        return None
    value = file.attrs[name]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _check_format(path: Path, file: h5py.File) -> None:
    name, version = _attribute(file, "format"), _attribute(file, "version")
    if not isinstance(name, str) or name != FORMAT:
        raise RunnerError(f"{path} is HDF5, but not a Gradspec model: it lacks the attribute format = {FORMAT!r}")
    if not isinstance(version, np.integer) or version < 1:
        raise RunnerError(f"{path} is damaged: it has no valid version")
    if version > VERSION:
        raise RunnerError(
            f"{path} has format version {version}, but this Gradspec reads versions up to {VERSION}; upgrade it"
        )


def _datasets(path: Path, file: h5py.File) -> Iterator[tuple[str, h5py.Dataset]]:
    """Yields every dataset, provided that the file is a plain tree and holds all of its own data."""
    pending, seen = [("", file["/"])], {file["/"].id}
    while pending:
        prefix, group = pending.pop()
        for key in group:
            name = f"{prefix}{key}"
            if not isinstance(group.get(key, getlink=True), h5py.HardLink) or (member := group[key]).id in seen:
                raise RunnerError(f"{path} is refused: /{name} is a link, and a model file has none")
            seen.add(member.id)
            if isinstance(member, h5py.Group):
                pending.append((f"{name}/", member))
            elif reason := _why_refused(member):
                raise RunnerError(f"{path} is refused: /{name} {reason}")
            else:
                yield name, member


def _why_refused(member: h5py.HLObject) -> str | None:
    if not isinstance(member, h5py.Dataset):
        return "is neither a group nor a dataset"
    storage = member.id.get_create_plist()
    if storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count():
        return "keeps its data outside the file (external or virtual storage)"
    if any(storage.get_filter(at)[0] != h5py.h5z.FILTER_FLETCHER32 for at in range(storage.get_nfilters())):
        return "is compressed or filtered, so its real size is unknown"
    if member.shape is not None and member.dtype.kind in "biuf":
        return None
    text = h5py.check_string_dtype(member.dtype)
    if member.shape is None or member.ndim > 1 or text is None or text.length is not None:
        return "holds neither numbers nor variable-length text"
    return "holds text that is not stored in one piece" if member.size and member.id.get_offset() is None else None


def _declared_bytes(dataset: h5py.Dataset, handle: BinaryIO, size: int) -> int:
    elements: int = max(math.prod(dataset.shape), math.prod(dataset.chunks or [0]))
    if dataset.dtype.kind != "O" or not elements:
        return elements * int(dataset.dtype.itemsize)
    return hdf5_heaps.declared_bytes(handle, size, dataset.id.get_offset(), elements)


def _check_sizes(path: Path, declared: Mapping[str, int], size: int) -> None:
    """Nothing is compressed, so a valid file is at least as large as what it declares."""
    if (total := sum(declared.values())) > size:
        raise RunnerError(
            f"{path} is refused: it is {size:,} bytes long but declares {total:,} bytes of data, "
            f"most of them in /{max(declared, key=declared.__getitem__)}"
        )


def _check_chunks(dataset: h5py.Dataset) -> None:
    """The library crashes on a chunk that is too short for its checksum, and returns zeros for a missing one."""
    found: list[int] = []
    dataset.id.chunk_iter(lambda chunk: found.append(chunk.size))
    count = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    size = math.prod(dataset.chunks) * dataset.id.get_type().get_size() + _FLETCHER_BYTES * dataset.fletcher32
    if len(found) != count or set(found) - {size}:
        raise ValueError(f"parts of {dataset.name} are absent or cut short")


def _load(dataset: h5py.Dataset) -> Value:
    if dataset.chunks:
        _check_chunks(dataset)
    if dataset.dtype.kind != "O":
        return np.asarray(dataset[()])
    text: str | list[str] = dataset.asstr("utf-8")[...].tolist()
    return text
