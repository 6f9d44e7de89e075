"""`runner init --pretrained`: a spec that fine-tunes a pretrained model on a task."""

import math
import os
from pathlib import Path

from engine.core.errors import EngineError
from engine.models.family import Family
from engine.models.text import Decoder
from engine.models.vision import VisionFamily
from runner.data.formats.base import shortened
from runner.errors import RunnerError
from runner.starter.tuning_tasks import Task
from runner.starter.wording import joined, listed, opening, quoted, scalar
from specs.pretrained import hub
from specs.pretrained.checkpoint import load_architecture
from specs.pretrained.tokenizer import end_id, load_tokenizer, side_files

_MODEL = '"${model_name}"'
_BATCH, _ENOUGH_STEPS, _EPOCHS = 16, 150, (3, 10)
_MAX_LENGTH = 512
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"  # ChatML, which many instruction-tuned models use


class PretrainedModel:
    """The model that `--pretrained` names, for a spec in `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.source = hub.resolved(name)
        try:
            self.family: Family = load_architecture(self.source)
        except EngineError as error:
            raise RunnerError(error.message) from None
        relative = Path(os.path.relpath(self.source, folder.resolve())).as_posix()
        self.name = (
            self.source if not os.path.isabs(self.source) else relative if relative[0] == "." else f"./{relative}"
        )

    @property
    def reads_pictures(self) -> bool:
        return isinstance(self.family, VisionFamily)

    @property
    def writes(self) -> bool:
        return isinstance(self.family, Decoder) and self.family.head == "next"

    @property
    def takes_adapters(self) -> bool:
        return not (isinstance(self.family, VisionFamily) and self.family.gives_feature_maps)

    @property
    def end(self) -> int | None:
        """The id of the piece that ends a text, if it names one."""
        try:
            return end_id(self.source, load_tokenizer(self.source))
        except EngineError:
            return None

    @property
    def max_length(self) -> int:
        return min(self.family.max_length or _MAX_LENGTH, _MAX_LENGTH)

    def template(self, fields: list[str]) -> str:
        """A prompt in the model's own form of a chat, if that is ChatML. Its Jinja template is code, and is not run."""
        prompt = "\n\n".join(f"{{{name}}}" for name in fields)
        try:
            is_chat = any("<|im_start|>assistant" in text for text in side_files(self.source).values())
        except EngineError as error:
            raise RunnerError(error.message) from None
        return _CHAT.format(prompt) if is_chat else f"{prompt}\n\n"

    def summary(self) -> str:
        """The expression for one vector an example, from the list `layers`."""
        if self.reads_pictures:
            return "layers[-1][:, 0]" if self.takes_adapters else "mean(layers[-1], axis=[2, 3])"
        return "layers[-1][:, -1]" if isinstance(self.family, Decoder) else "mean(layers[-1], axis=1)"


def _pieces(name: str, fields: list[str], max_length: int, *options: str) -> list[str]:
    field = listed(map(scalar, fields)) if fields[1:] else scalar(fields[0])
    settings = ["type: pieces", f"tokenizer: {_MODEL}", f"field: {field}", "split: none", *options]
    return [
        f"  {name}:",
        *(f"    {line}" for line in settings),
        f"    max_length: {max_length}  # longer texts are cut, with a warning",
    ]


def _writing(task: Task, model: PretrainedModel) -> list[list[str]]:
    first, end = task.sources[0], model.end
    eos, until = ([], "") if end is None else (["eos: true"], f", until={end}")
    if task.kind == "answer":
        template, steps = f"template: {quoted(model.template(list(task.sources)))}", model.max_length // 4
        inputs = _pieces("x", [first, task.target], model.max_length, *eos, template)
        inputs += _pieces("prompt", [first], model.max_length - steps, template)
        wanted = "where(x.segments == 1, x, -1)[:, 1:]  # only the answer counts"
        output = f"decode(scores, previous, start=prompt, steps={steps}{until})  # the answer that `predict` writes"
    else:
        inputs = _pieces("x", [first], model.max_length, *eos)
        wanted, output = "x[:, 1:]", "scores  # for `runner generate`"
    return [
        ["inputs:", *inputs],
        [
            "graph:",
            "  previous: x[:, :-1]",
            f"  scores: pretrained(x, model={_MODEL}, head=true, lora=rank, ids=previous)",
            f"  next: {wanted}",
        ],
        ["loss: cross_entropy(scores, next)"],
        ["metrics:", "  perplexity: perplexity(scores, next)"],
        ["outputs:", f"  x: {output}"],
    ]


def _predicting(task: Task, model: PretrainedModel) -> list[list[str]]:
    field = scalar(task.sources[0])
    if model.reads_pictures:
        x, vectors = [f"  x: {{type: image, field: {field}, processor: {_MODEL}}}"], model.summary()
    elif task.kind == "tags":
        x, vectors = (
            [f"  x: {{type: pieces, field: {field}, tokenizer: {_MODEL}}}"],
            'pool_pieces(layers[-1], x, mode="mean")',
        )
    else:
        x, vectors = _pieces("x", list(task.sources), model.max_length), model.summary()
    if task.kind == "number":
        head, loss, metrics = "linear(h, size=1)[:, 0]", "mse", ["rmse", "r2"]
    else:
        head, loss, metrics = "linear(h, size=y.vocab_size)", "cross_entropy", ["accuracy"]
    spans = ["  f1: span_f1(prediction, y)"] * task.has_spans
    return [
        ["inputs:", *x, f"  y: {{type: {task.kind}, field: {scalar(task.target)}{task.options}}}"],
        [
            "graph:",
            f"  layers: pretrained(x, model={_MODEL}{', lora=rank' * model.takes_adapters})",
            f"  h: dropout({vectors}, p=0.1)",
            f"  prediction: {head}",
        ],
        [f"loss: {loss}(prediction, y)"],
        ["metrics:", *(f"  {name}: {name}(prediction, y)" for name in metrics), *spans],
        ["outputs:", "  y: prediction"],
    ]


def _training(task: Task, model: PretrainedModel) -> list[str]:
    """A small data set gets more epochs."""
    is_writing, (least, most) = task.kind in ("answer", "text"), _EPOCHS
    epochs = math.ceil(_ENOUGH_STEPS * _BATCH / task.examples) if task.examples and not is_writing else least
    return [
        "train:",
        f"  epochs: {min(max(epochs, least), most)}",
        f"  batch: {_BATCH if model.reads_pictures else '{tokens: 400}'}",
        "  lr: 1e-3",
        "  schedule: linear(warmup=10)",
        "  clip: 1",
        *["  select: f1"] * task.has_spans,
        *["  groups: {layers/*: {lr: 1e-4}}  # to train only the head, write `frozen: true`"]
        * (not model.takes_adapters),
    ]


def tuning_spec(task: Task, model: PretrainedModel) -> str:
    sources, is_writing = " and ".join(map(shortened, task.sources)), task.kind in ("answer", "text")
    aim = (
        f"write texts like those in the field {sources}"
        if task.kind == "text"
        else f"predict {shortened(task.target)} from {sources}"
    )
    rank = "  rank: 16  # of the adapters that are trained while the model stays frozen"
    return joined(
        [
            [
                *opening(f"Fine-tunes {model.name} to {aim}.", task.assumptions),
                "vars:",
                f"  model_name: {quoted(model.name)}",
                *[rank] * model.takes_adapters,
            ],
            task.data,
            *(_writing(task, model) if is_writing else _predicting(task, model)),
            _training(task, model),
        ]
    )
