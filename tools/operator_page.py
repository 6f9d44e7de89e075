"""Writes docs/operators.md from the registries.

An operator goes under its module's heading. That is the module's `HEADING`, if it has one, and otherwise the entry of
`HEADINGS` that has a keyword in the module's dotted name or, failing that, in the first line of its docstring.
So `engine/nn/ranking_metrics.py` needs no entry here. A `Criterion` in any other module is a loss if its goal is "min",
and else a metric.
"""

import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args, get_origin

from engine.core import registry

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

Everything that a spec can call, with its arguments and defaults. Where an argument is a choice, the first is the
default. Arguments after `*` must be named. A *layer* creates parameters of its own. This page is made from the
definitions by `make pages`.

{contents}

Operands broadcast as in NumPy, and numbers and nested lists count as tensors. Besides the names below there are the
operators `+ - * / // % ** @`, comparisons, `& | ~`, and subscripts. A subscript takes integers, slices, `...` and one
tensor of indices.

## Ragged axes

An axis is *ragged* if its length differs by example, as that of a sentence does.

| Along a ragged axis | What happens |
|---|---|
| Reductions, matmuls, softmax, losses, attention, recurrences | Padding is left out. An empty row gives zeros. |
| Slices, negative indices, `flip`, `concat`, `pad`, `tile`, `topk` | Each example's own length is used. |
| An index that an example does not reach | Gives zeros. On any other axis it is an error. |
| `reshape`, `flatten` | Refused if the axis would not stay whole. |

Shapes are worked out as if no example were empty. So `x[:, :1]` has size 1 and broadcasts, and
`concat([start, x[:, :-1]], axis=1)` is as long as `x`. For an empty example, the first therefore holds one zero, and
the second lacks `start`.

## Random numbers

A draw depends on `train.seed`, its entry's name, the example and, in training, the step. Every evaluation therefore
makes the same draws, and an example's do not depend on its batch.
"""

# The page's headings in order, each with the keywords of its modules.
HEADINGS = {
    "Dense layers": "dense linear",
    "Convolution and pooling": "conv convolution pooling",
    "Recurrent layers": "recurrent",
    "Attention": "attention",
    "Normalisation": "normalization normalisation",
    "Activations": "activations softmax",
    "Dropout and augmentation": "dropout augmentation",
    "Image resampling and matching": "resampling correlation",
    "Sound": "spectrogram",
    "Pretrained models": "models pretrained pieces",
    "Parsing and tagging": "biaffine crf spanning",
    "Losses": "losses loss",
    "Metrics": "metrics metric",
    "Arithmetic and comparison": "elementwise arithmetic",
    "Exponentials and trigonometry": "transcendental",
    "Reductions and sorting": "reduce reductions scan host",
    "Segments": "segments",
    "Matrix multiplication": "contraction matmul",
    "Shapes and indexing": "shape views index",
    "Creating tensors": "create",
    "Random tensors": "distributions random",
}
# Operators that a user looks for elsewhere than with the rest of their module.
EXCEPTIONS = {
    "cosine_similarity": "Matrix multiplication",
    "crf_loss": "Losses",
    "ctc_decode": "Parsing and tagging",
    "dropout": "Dropout and augmentation",
    "normalize": "Normalisation",
    "word_dropout": "Dropout and augmentation",
}


def module_heading(module):
    if hasattr(module, "HEADING"):
        return module.HEADING
    # The last word of a name says most: `attention_metrics` holds metrics.
    name_words = reversed(re.split("[._]", module.__name__))
    summary_words = re.findall(r"\w+", (module.__doc__ or "").lower().partition("\n")[0])
    for word in (*name_words, *summary_words):
        for heading, keywords in HEADINGS.items():
            if word in keywords.split():
                return heading
    return None


def heading_of(definition, module):
    heading = EXCEPTIONS.get(definition.__name__) or module_heading(module)
    if definition in registry.criteria and heading not in ("Losses", "Metrics"):
        return "Losses" if registry.criteria[definition].goal == "min" else "Metrics"
    if heading is None:
        raise LookupError(f'{module.__name__} needs a heading in docs/operators.md, as in HEADING = "Audio"')
    return heading


def sections():
    """The definitions under each heading. Their order does not depend on that of the imports."""

    keywords = " ".join(HEADINGS.values()).split()

    def order(definition):
        """Modules that are named by a keyword come first, in the keywords' order."""
        module = definition.__module__.rpartition(".")[2]
        return definition.__name__ in EXCEPTIONS, [*keywords, module].index(module), module

    found = defaultdict(list, {heading: [] for heading in HEADINGS})
    for definition in sorted([*registry.layers.values(), *registry.functions.values()], key=order):
        found[heading_of(definition, sys.modules[definition.__module__])].append(definition)
    found["Initialisers"] += registry.initializers.values()
    found["Optimizers"] += registry.optimizers.values()
    found["Schedules"] += registry.schedules.values()
    return found


def argument(parameter):
    if parameter.kind is parameter.VAR_POSITIONAL:
        return f"{parameter.name}..."
    if parameter.default is parameter.empty:
        return parameter.name
    values = get_args(parameter.annotation) if get_origin(parameter.annotation) is Literal else [parameter.default]
    words = {"None": "null", "True": "true", "False": "false"}
    shown = [f'"{value}"' if isinstance(value, str) else words.get(repr(value), repr(value)) for value in values]
    assert values[0] == parameter.default
    return f"{parameter.name}={'|'.join(shown)}"


def table_row(definition):
    parameters = inspect.signature(definition).parameters.values()
    arguments = [argument(one) for one in parameters if one.kind is not one.KEYWORD_ONLY]
    if named := [argument(one) for one in parameters if one.kind is one.KEYWORD_ONLY]:
        arguments += ["*", *named]
    meaning = " ".join(definition.__doc__.split())
    if definition in registry.layers.values():
        meaning = f"*Layer.* {meaning}"
    cells = [f"`{definition.__name__}({', '.join(arguments)})`", meaning]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page():
    by_heading = sections()
    links = [f"[{heading}](#{heading.lower().replace(' ', '-')})" for heading in by_heading]
    lines = [INTRODUCTION.format(contents=" ·\n".join(links))]
    for heading, definitions in by_heading.items():
        lines += [f"## {heading}\n", "| Call | Meaning |", "|---|---|", *map(table_row, definitions), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
