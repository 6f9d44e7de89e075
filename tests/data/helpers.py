"""Specs with nothing but data and inputs, and ways to look at what they give."""

import json

import numpy as np
import pytest

import specs
from runner import data


def make_spec(folder, settings, inputs, **sections):
    document = {"data": settings, "inputs": inputs, "parameters": {"w": {"shape": [1]}}, "loss": "sum(w)", **sections}
    return specs.loads(json.dumps(document, indent=1), folder=folder)


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def spec_for(folder, name, content, inputs, **settings):
    write(folder / name, content)
    return make_spec(folder, {"train": name, **settings}, inputs)


def load(folder, name, content, inputs, **settings):
    return data.load(spec_for(folder, name, content, inputs, **settings))


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def everything(dataset, split="train"):
    """The feeds of all examples, in the file's order."""
    examples = dataset.splits[split]
    return examples.batch(np.arange(len(examples))).feeds


def tokens_of(dataset, name, split="train", axis="time"):
    feeds, tokens = everything(dataset, split), np.array(dataset.encoders.vocabulary(name).tokens, object)
    if feeds[name].ndim == 1:
        return tokens[feeds[name]].tolist()
    return [tokens[row[:length]].tolist() for row, length in zip(feeds[name], feeds[f"{axis}.lengths"], strict=True)]


def refusal(function, *arguments, **keywords):
    with pytest.raises(specs.SpecError) as caught:
        function(*arguments, **keywords)
    return caught.value.diagnostics[0]


def messages(dataset):
    return "\n".join(warning.render("warning") for warning in dataset.warnings)


def values_of(dataset, name, split="train"):
    """An input's numbers or tokens, for one example after another. None is a missing class."""
    values = dataset.splits[split].columns[name].values.reshape(-1).tolist()
    labels = dataset.encoders.facts()[name].labels
    return [labels[row] if row >= 0 else None for row in values] if labels else values
