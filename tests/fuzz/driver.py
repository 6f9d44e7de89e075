"""Feeds a parser mutations of good input. It must accept each one, or refuse it with a place and a cause."""

import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from random import Random

from runner import RunnerError
from specs import SpecError

ODD = [*(bytes([byte]) for byte in b"\0\t\n\r \"',.-#\\\x80\xff"), b"\r\n", b"\n\n", b"\xef\xbb\xbf", b"\xed\xa0\x80"]
ODD += [text.encode() for text in ("é", "e\u0301", "\u2028", "\u00a0", "٣", "²", "nan", "inf", "1e999", "1_0", "")]
ODD += [str(number).encode() for number in (0, -1, 2**31, 2**63, 10**30)] + [b"9" * 5000]


def mutated(draw: Random, data: bytes, tokens: Sequence[bytes] = ()) -> bytes:
    """A few changes, each to a byte, a word, a line or the end."""
    for _ in range(draw.choice([1, 1, 2, 4])):
        parts = re.findall(draw.choice([rb"(?s).", rb"(?s)\w+|.", rb"(?s)\w+|.", rb"[^\n]*\n?"]), data) or [b""]
        at = draw.randrange(len(parts))
        new = draw.choice(draw.choice([ODD, tokens or ODD, parts, [draw.randbytes(1)]]))
        match draw.randrange(10):
            case 0:
                del parts[at:]
            case 1:
                del parts[at]
            case 2:
                parts[at] *= draw.choice([2, 3, 100])
            case 3 | 4:
                parts.insert(at, new)
            case _:
                parts[at] = new
        data = b"".join(parts)[: 2**20]
    return data


@dataclass(frozen=True)
class Target:
    seeds: Callable[[Path], list[bytes]]  # good inputs, given an empty folder
    read: Callable[[bytes, Path], None]  # given that folder; it also asserts what must hold of an accepted input
    tokens: Sequence[bytes] = ()  # what means something to this parser
    mutate: Callable[[Random, bytes, Sequence[bytes]], bytes] = mutated
    executions: int = 150  # in the test suite


def targets() -> dict[str, Target]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent / "targets")])
    tables = [import_module(f"tests.fuzz.targets.{module.name}").TARGETS for module in modules]
    return {name: target for table in tables for name, target in table.items()}


def refusal(target: Target, data: bytes, folder: Path) -> str | None:
    """The message with which the input is refused, if it is. Any other outcome raises."""
    try:
        target.read(data, folder)
    except SpecError as error:
        message = str(error)
        located = error.diagnostics and all(fault.path and fault.message for fault in error.diagnostics)
    except RunnerError as error:
        message = str(error)
        located = folder.name in message
    else:
        return None
    assert located, f"no file is named: {message}"
    return message
