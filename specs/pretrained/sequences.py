"""Joining the pieces of one or two texts into a sequence, with a tokenizer's special tokens and within a length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from engine.core.tensor import Array

Text: TypeAlias = Sequence[Sequence[int]]  # the ids of each word; a text that is not split is one word


@dataclass(frozen=True)
class Markers:
    """The special tokens before, between and after the texts."""

    opening: Sequence[int]
    closing: Sequence[int]
    middle: Sequence[int] = ()
    second_opening: int = 0  # how many of the middle ones, at their end, belong to the second text

    def __len__(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)


@dataclass(frozen=True)
class Tokenized:
    """Sentences as pieces, one sentence after another. All arrays are int32."""

    ids: Array  # [pieces], with each sentence's special tokens
    segments: Array  # [pieces]: 1 in the second text of a pair
    lengths: Array  # [sentences]: pieces
    lost: Array  # [sentences]: the pieces that were cut off
    counts: Array  # [sentences]: words
    offsets: Array  # [words]: the place of the first piece in its sentence
    lens: Array  # [words]


def _kept(lengths: Sequence[int], room: int) -> list[int]:
    """How many pieces of each text fit. The longer of two is cut first, as by `longest_first` in `transformers`."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _cut_before_tail(text: Text, room: int, tail: int) -> Text:
    """A whole text in `room` pieces, which end as it does."""
    (ids,), tail = text, min(tail, room)
    return [[*ids[: room - tail], *ids[len(ids) - tail :]]]


def joined(
    examples: Iterable[Sequence[Text]], markers: Markers, max_length: int | None = None, tail: int = 0
) -> Tokenized:
    """Each example's one or two texts as one sequence of at most `max_length` pieces, which counts the markers.

    A text is cut at its end. But the first, if it is not split, keeps its last `tail` pieces.
    """
    ids: list[int] = []
    segments: list[int] = []
    offsets: list[int] = []
    lengths, lost, counts, lens = [], [], [], []
    for texts in examples:
        start, first_word = len(ids), len(offsets)
        whole = [sum(map(len, text)) for text in texts]
        kept = whole if max_length is None else _kept(whole, max_length - len(markers))
        if tail and kept[0] < whole[0]:
            texts = [_cut_before_tail(texts[0], kept[0], tail), *texts[1:]]
        for text, room, before in zip(texts, kept, [markers.opening, markers.middle], strict=False):
            ids += before
            second_start, end = len(ids) - markers.second_opening, len(ids) + room
            for word in text:
                if part := word[: end - len(ids)]:
                    offsets.append(len(ids) - start)
                    lens.append(len(part))
                    ids += part
        ids += markers.closing
        in_second = len(ids) - second_start if len(texts) > 1 else 0
        segments += [0] * (len(ids) - start - in_second) + [1] * in_second
        lengths.append(len(ids) - start)
        lost.append(sum(whole) - sum(kept))
        counts.append(len(offsets) - first_word)
    return Tokenized(*(np.array(part, np.int32) for part in (ids, segments, lengths, lost, counts, offsets, lens)))
