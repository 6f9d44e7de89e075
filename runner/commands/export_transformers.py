"""`runner export --format transformers`: a fine-tuned model as a folder that `from_pretrained` loads."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from engine.core import graph
from engine.core.parameters import Read
from engine.core.tensor import Array
from engine.models import lora
from engine.models.text import Decoder
from runner.console import warn
from runner.data.encoders.images import ImageEncoder
from runner.data.encoders.pieces import PiecesEncoder
from runner.errors import RunnerError
from runner.files import atomic, exchange
from runner.model.session import Session
from specs.diagnostics import at_origin
from specs.lowering.model import Output
from specs.lowering.pretrained import PretrainedCall
from specs.pretrained import hub, processor
from specs.pretrained.tokenizer import SIDE_FILES
from specs.settings.inputs import ClassesInput

_PLAIN_TOKENIZER = '{"tokenizer_class": "PreTrainedTokenizerFast"}'  # which takes tokenizer.json as it stands


def check_free(folder: Path) -> None:
    with atomic.writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise RunnerError(
                f"{folder} exists; name a new or empty folder, so that no other model's files are mixed in"
            )


def _head(session: Session) -> tuple[PretrainedCall, Output]:
    """The call of `pretrained` whose head gives an output, with no parameter from outside it.

    Of several such outputs, one that names the head's classes is preferred.
    """
    evaluation, found = session.model.evaluation, dict[str, tuple[PretrainedCall, Output]]()
    for output in sorted(evaluation.outputs.values(), key=lambda one: not (one.predicts or one.named_by)):
        nodes = set(graph.every_node([output.value]))
        names = [node.op.variable.name for node in nodes if isinstance(node.op, Read)]
        for call in evaluation.pretrained:
            if call.scores is not None and names and all(name.startswith(f"{call.path}/") for name in names):
                found.setdefault(call.path, (call, output))
    if len(found) != 1:
        raise RunnerError(
            f"--format transformers needs the `outputs` to come from one `pretrained(…, head=true)` and no other "
            f"layer, but {len(found) or 'none'} do; any model's weights can be exported to a .safetensors file"
        )
    return next(iter(found.values()))


def _warn_of_the_rest(session: Session, call: PretrainedCall, output: Output) -> None:
    """The folder holds none of the graph round the head."""
    changes_input = call.read is not session.model.evaluation.inputs.get(call.input or "")
    changes_scores = output.value is not call.scores
    if call.family.head == "next":  # `transformers` too shifts and decodes a text
        changes_input, changes_scores = False, changes_scores and output.value.is_float
    if changes_input or changes_scores:
        message = "only this layer is exported, without what the graph does to its input or to its scores"
        warn([at_origin(call.origin, message, "do the same round the model in `transformers`")])


def _weights(session: Session, call: PretrainedCall) -> dict[str, Array]:
    adapters, found = lora.merge(session.model.collection), {}
    for path, values in session.weights().items():
        if path.startswith(f"{call.path}/") and path not in adapters:
            name = call.family.saved_name(path.removeprefix(f"{call.path}/").replace("/", "."))
            found[name] = np.asarray(values, np.float32)
            if name.endswith(".running_mean"):  # PyTorch's batch norm also expects its counter
                found[name.removesuffix("running_mean") + "num_batches_tracked"] = np.zeros((), np.int64)
    return found


def _config(session: Session, call: PretrainedCall, output: Output) -> dict[str, Any]:
    """The model's own, with the type of the weights as they are now, and the spec's classes and end token."""
    config = json.loads(session.spec.configurations[call.path]) | {"dtype": "float32", "torch_dtype": "float32"}
    settings = session.spec.inputs.get(output.predicts or output.named_by or "")
    if isinstance(settings, ClassesInput) and settings.classes and len(settings.classes) == call.family.classes:
        config["id2label"] = dict(enumerate(settings.classes))
        config["label2id"] = {name: row for row, name in enumerate(settings.classes)}
    encoder = session.encoders.inputs.get(call.input or "")
    end = encoder.end if isinstance(encoder, PiecesEncoder) else None
    if isinstance(call.family, Decoder) and end is not None and end not in call.family.end_ids:
        config["eos_token_id"] = [*call.family.end_ids, end]
    return dict(config)


def _input_files(session: Session, call: PretrainedCall) -> dict[str, str]:
    """The tokenizer's or the picture processor's files."""
    encoder = session.encoders.inputs.get(call.input or "")
    if isinstance(encoder, PiecesEncoder):
        own = {name: text for name, text in encoder.side_files.items() if name in SIDE_FILES}
        options = hub.parse_object(own.get("tokenizer_config.json", _PLAIN_TOKENIZER), "tokenizer_config.json")
        if encoder.settings.is_pair:  # the tokenizer must give token types if, and only if, the model was given them
            types = ["token_type_ids"] if call.family.reads_segments else []
            options["model_input_names"] = ["input_ids", *types, "attention_mask"]
        if encoder.settings.has_words and encoder.tokenizer.word_prefix:
            options["add_prefix_space"] = True
        return own | {"tokenizer_config.json": json.dumps(options, indent=2), "tokenizer.json": encoder.tokenizer.text}
    if isinstance(encoder, ImageEncoder) and encoder.processor and not call.family.config.has("pretrained_cfg"):
        return {processor.FILE: json.dumps(encoder.processor.for_transformers(), indent=2)}
    return {}


def write(session: Session, folder: Path) -> dict[str, Array]:
    """Writes the folder whole or not at all, and returns its weights."""
    call, output = _head(session)
    _warn_of_the_rest(session, call, output)
    weights, texts = _weights(session, call), _input_files(session, call)
    texts["config.json"] = json.dumps(_config(session, call, output), indent=2)
    with atomic.writing(folder):
        (target := folder.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (made := Path(scratch, target.name)).mkdir()
            for name, text in texts.items():
                (made / name).write_text(text, encoding="utf-8")
            with (made / "model.safetensors").open("wb") as file:
                exchange.write_safetensors(file, weights, ())
            if target.exists():
                target.rmdir()
            made.rename(target)
    return weights
