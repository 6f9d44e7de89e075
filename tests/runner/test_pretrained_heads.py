"""Heads and their classes, adapters, picture processors and exports, on tiny checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import load_file, save_file

import specs
from runner.files import hdf5
from runner.model.session import load_model
from runner.options import Options
from specs.pretrained import hub
from tests.manual.pages import ROOT
from tests.runner.projects import sets, write
from tests.runner.tiny_checkpoints import (
    CONFIGS,
    TEXTS,
    reads_pictures,
    run,
    spec_text,
    stand_in_for_the_hub,
    write_checkpoint,
    write_picture,
)

REFERENCE = ("--device", "reference")
CLASSIFIER = """\
data: {train: rows.jsonl, valid: rows.jsonl}
inputs:
  x: {type: pieces, field: [a, b], tokenizer: ./model, split: none}
  y: {type: label, classes: ./model}
graph:
  scores: pretrained(x, "./model", head=true, lora=2)
loss: cross_entropy(scores, y)
outputs: {y: scores, raw: scores}
train: {epochs: 2, batch: 2, lr: 0.1}
"""
ROWS = [{"a": "the cat", "b": "sat", "y": "no"}, {"a": "a", "b": "cats", "y": "no"}, {"a": "sat", "b": "a", "y": "yes"}]
ROWS.append({"a": "cat", "b": "the", "y": "maybe"})


@pytest.fixture
def classifier():
    write_checkpoint("model", "bert-example")
    write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS))
    return write("spec.yaml", CLASSIFIER)


def predictions(runner, model, name="raw"):
    lines = runner("predict", model, "rows.jsonl", *REFERENCE).out.splitlines()
    return [json.loads(line)[name] for line in lines]


def pairs():
    return [[row["a"], row["b"]] for row in ROWS]


@pytest.mark.parametrize(
    ("classes", "said"),
    [
        ("null", "class 0 is `yes` to the head"),
        ("[Yes, maybe, no]", "class 1 is `no` to the head"),
        ("[yes, no, maybe]", None),
    ],
)
def test_a_head_is_not_read_by_classes_in_another_order(runner, classifier, classes, said):
    changes = sets(f"inputs.y.classes={classes}", "inputs.y.map={yes: Yes}" if "Yes" in classes else "train.seed=0")
    result = runner("export", classifier, "--untrained", "-o", "m.h5", *changes, status=2 if said else 0)
    assert said is None or said in result.err


def test_a_head_with_unnamed_classes_needs_them_listed(runner, classifier):
    write_checkpoint("model", "bert-example", id2label={str(row): f"LABEL_{row}" for row in range(3)})
    export = "export", classifier, "--untrained", "-o", "m.h5", "--set"
    assert "does not name its classes" in runner(*export, "inputs.y.classes=null", status=2).err
    runner(*export, "inputs.y.classes=[no, yes, maybe]")


@pytest.mark.parametrize("source", ["someone/tagger", "model", "model/model.safetensors"])
def test_load_matches_a_heads_rows_by_their_names(runner, classifier, monkeypatch, source):
    monkeypatch.setattr(hub, "_download", lambda *parts: next(Path("model").resolve().glob(parts[3]), None))
    graph = 'graph.scores=linear(pretrained(x, "./model", name=body)[-1][:, 0], size=y.vocab_size, name=classifier)'
    changes = sets(graph, "inputs.y.classes=null", f"load={{path: {source}, rename: {{bert: body}}}}")
    assert "missing 0" in runner("export", classifier, "--untrained", "-o", "m.h5", *changes).err
    session = load_model(Path("m.h5"), Options())
    order = [["yes", "no", "maybe"].index(name) for name in session.encoders.vocabulary("y").tokens]
    assert order != [0, 1, 2]
    assert np.array_equal(
        session.weights()["classifier/weight"], load_file("model/model.safetensors")["classifier.weight"][order]
    )
    assert specs.loads(session.spec.text).load == session.spec.load

    write_checkpoint("model", "bert-example", id2label={"0": "a", "1": "b", "2": "c"})
    assert "went by position" in runner("export", classifier, "--untrained", "-o", "m.h5", *changes).err


def test_adapters_alone_are_trained_and_kept_twice_and_resuming_is_exact(runner, classifier):
    changes = sets("train.select={metric: loss, goal: max}", "train.epochs=3")  # so that the best weights are early
    runner("train", classifier, "--out", "whole", *changes, *REFERENCE)
    runner("train", classifier, "--out", "parts", *changes, "--set", "train.epochs=2", *REFERENCE)
    start = load_file("model/model.safetensors")
    runner("train", classifier, "--out", "parts", "--resume", *changes, *REFERENCE)
    for name in ("best.h5", "last.h5"):
        assert Path("whole", name).read_bytes() == Path("parts", name).read_bytes()
    saved = hdf5.read(Path("whole/last.h5"))
    extra = [
        name for name in saved if name.startswith(("training/optimizer/slots", "training/history/best/parameters"))
    ]
    assert len(extra) == 3 * 2 * 4  # two moments and the best values, of A and B, of four projections
    assert all("/lora_" in name for name in extra)
    name = "encoder.layer.0.attention.self.query.weight"
    assert np.array_equal(saved[f"parameters/scores/{name.replace('.', '/')}"], start[f"bert.{name}"])
    session = load_model(Path("whole"), Options())
    copied = session.weights(copy=True)
    shared = {name for name, one in session.model.collection.items() if np.shares_memory(one.values, copied[name])}
    assert shared == {name for name in copied if "/lora_" not in name}


def tuned(runner, case, options):
    """Trains a checkpoint into `run`, and returns its examples and its scores for the first."""
    model = write_checkpoint("model", case).absolute()
    examples = [write_picture("picture.png")] if reads_pictures(CONFIGS[case]) else [TEXTS]
    text = spec_text(model, examples, f", head=true{options}") + "loss: mean(sin(y))\noutputs: {y: y}\n"
    runner("train", write("s.yaml", text + "train: {steps: 3, lr: 0.02}\n"), "--out", "run", *REFERENCE)
    (before,) = run(model, examples)[1]
    shutil.rmtree(model)
    session = load_model(Path("run"), Options(device="reference"))
    feeds = run(write_checkpoint("again", case).absolute(), examples)[0]
    (scores,) = session.backend.compile([session.model.evaluation.outputs["y"].value])(feeds)
    assert np.abs(scores - before).max() > 1e-3
    return examples, scores


EXPORTS = [
    ("albert-masked", ", lora=2, lora_alpha=5"),
    ("squeezebert-example", ', lora=2, lora_targets=["*"]'),
    ("gpt2", ', lora=3, lora_targets=["c_attn", "mlp.c_proj"]'),
    ("llama", ", lora=2"),
    ("dinov2", ", lora=2"),
    ("resnet-basic", ""),
]


@pytest.mark.parametrize(("case", "options"), EXPORTS)
def test_an_export_for_transformers_has_the_adapters_merged(runner, case, options):
    examples, scores = tuned(runner, case, options)
    runner("export", "run", "-o", "out", "--format", "transformers")
    names = {name for name in load_file("out/model.safetensors") if "num_batches" not in name}
    assert names == load_file("again/model.safetensors").keys()
    assert_allclose(run(Path("out").absolute(), examples)[1][0], scores, atol=1e-5 * np.abs(scores).max())
    assert "exists" in runner("export", "run", "-o", "out", "--format", "transformers", status=2).err


@pytest.mark.peers
@pytest.mark.parametrize(
    ("case", "options"), [*EXPORTS, ("roberta-example", ""), ("distilbert-masked", ""), ("vit", "")]
)
def test_transformers_loads_an_export_and_gives_our_scores(runner, case, options):
    from tests.fixtures.pretrained.record_families import peer_outputs

    (example,), scores = tuned(runner, case, options)
    runner("export", "run", "-o", "out", "--format", "transformers")
    assert_allclose(peer_outputs("out", example)[2], scores, atol=1e-4 * np.abs(scores).max())


def test_other_exports_merge_the_adapters_too(runner, classifier):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    runner("train", classifier, "--out", "run", *REFERENCE)
    scores = predictions(runner, "run")
    runner("export", "run", "-o", "m.onnx")
    assert not [one.name for one in onnx.load("m.onnx").graph.initializer if "lora" in one.name]
    feeds, _ = run(Path("model").absolute(), pairs())
    given = {"x": feeds["x"], "x_segments": feeds["x.segments"], "x_lengths": feeds["piece.lengths"]}
    given = {name: values.astype(np.int64) for name, values in given.items()}
    assert_allclose(onnxruntime.InferenceSession("m.onnx").run(["raw"], given)[0], scores, atol=1e-5)

    runner("export", "run", "-o", "m.safetensors")
    plain = sets('graph.scores=pretrained(x, "./model", head=true)', "load={path: m.safetensors, strict: true}")
    runner("export", classifier, "--untrained", "-o", "plain.h5", *plain)
    assert_allclose(predictions(runner, "plain.h5"), scores, atol=1e-5)


def test_of_two_biases_for_masked_pieces_the_decoders_is_read_as_in_transformers():
    model = write_checkpoint("model", "albert-masked").absolute()
    (before,), weights = run(model, [TEXTS])[1], load_file(model / "model.safetensors")
    save_file(weights | {"predictions.decoder.bias": weights["predictions.bias"] + 1}, model / "model.safetensors")
    assert_allclose(run(model, [TEXTS])[1][0], before + 1, atol=1e-5)


def test_ids_are_read_in_place_of_the_inputs_own(runner):
    model = write_checkpoint("model", "bert-masked").absolute()
    text = spec_text(model, [["the cat", "cat"]], ', head=true, ids=where(x == "cat", 6, x)')
    write("rows.jsonl", '{"a": "the cat", "b": "cat"}\n')
    runner(
        "export", write("s.yaml", text + "loss: cross_entropy(y, x)\noutputs: {raw: y}\n"), "--untrained", "-o", "m.h5"
    )
    assert_allclose(predictions(runner, "m.h5"), run(model, [["the sat", "sat"]])[1][0], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("lora=0", "at least 1"),
        ("lora_alpha=8", "need `lora`"),
        ('lora=2, lora_targets=["q_proj"]', "none of the model's projections: query, key, value, dense"),
        ("ids=x[:, 1:]", "the `ids` of a pair need its shape"),
        ("ids=x * 0.5", "needs ids of shape"),
    ],
)
def test_faulty_calls(runner, classifier, call, said):
    assert (
        said
        in runner(
            "check", classifier, "--set", f'graph.scores=pretrained(x, "./model", head=true, {call})', status=2
        ).err
    )


@pytest.mark.parametrize(
    ("case", "changes", "said"),
    [
        ("bert-example", {"architectures": ["BertForQuestionAnswering"]}, "names BertForQuestionAnswering"),
        ("bert-masked", {"tie_word_embeddings": False}, "`tie_word_embeddings`"),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}}, "`rope_type`"),
        ("llama", {"is_causal": False}, "`is_causal`"),
        ("bert-example", {"is_causal": True}, "`is_causal`"),
        ("llama", {"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "`scale_attn_by_inverse_layer_idx`"),
        ("gpt2", {"model_type": "resnet", "architecture": None}, "reads an input of type `image`"),
        ("gpt2", {"model_type": None, "architecture": "resnet50d"}, "`architecture` resnet50d"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(runner, case, changes, said):
    text = spec_text(write_checkpoint("model", case, **changes), [TEXTS], ", head=true") + "loss: sum(y)\n"
    assert runner("check", write("s.yaml", text), status=2).err.count(said) == 1


@pytest.mark.parametrize(
    ("case", "table", "matrix"),
    [
        ("llama", "model.embed_tokens", "lm_head"),
        ("gpt2", "transformer.wte", "lm_head"),
        ("bert-masked", "bert.embeddings.word_embeddings", "cls.predictions.decoder"),
        ("roberta-masked", "roberta.embeddings.word_embeddings", "lm_head.decoder"),
        ("albert-masked", "albert.embeddings.word_embeddings", "predictions.decoder"),
        ("distilbert-masked", "distilbert.embeddings.word_embeddings", "vocab_projector"),
    ],
)
def test_tied_weights_may_be_stored_under_either_name_but_must_not_differ(runner, case, table, matrix):
    model = write_checkpoint("model", case).absolute()
    (expected,), weights = run(model, [TEXTS])[1], load_file(model / "model.safetensors")
    values = weights.pop(f"{table}.weight")
    save_file(weights | {f"{matrix}.weight": values}, model / "model.safetensors")
    assert np.array_equal(run(model, [TEXTS])[1][0], expected)

    save_file(weights | {f"{table}.weight": values, f"{matrix}.weight": -values}, model / "model.safetensors")
    spec = write("s.yaml", spec_text(model, [TEXTS], ", head=true") + "loss: sum(y)\n")
    assert "`tie_word_embeddings`" in runner("export", spec, "--untrained", "-o", "m.h5", status=2).err
    run(model, [TEXTS], layers=1)  # which has no use for the head


def test_a_heads_score_is_not_taken_for_a_standardised_number(runner, classifier):
    write("rows.jsonl", "".join(json.dumps(row | {"y": 10 * at}) + "\n" for at, row in enumerate(ROWS)))
    number = sets("inputs.y=number", "loss=mse(scores[:, 0], y)", "outputs.y=scores[:, 0]")
    assert "`standardize: false`" in runner("check", classifier, *number, status=2).err
    learned = "linear(scores, size=1)[:, 0]"
    runner("check", classifier, *number, *sets(f"graph.z={learned}", "loss=mse(z, y)", "outputs.y=z"))
    plain = sets("inputs.y={type: number, standardize: false}")
    runner("export", classifier, "--untrained", "-o", "m.h5", *number, *plain)
    assert_allclose(predictions(runner, "m.h5", "y"), run(Path("model").absolute(), pairs())[1][0][:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        ("name=same", False),
        ("outputs.y=-scores", True),
        ('graph.scores=pretrained(x, "./model", head=true, ids=where(x == "cat", 6, x))', True),
    ],
)
def test_an_export_for_transformers_says_what_it_leaves_out(runner, classifier, change, warns):
    runner("export", classifier, "--untrained", "-o", "m.h5", *sets(change))
    assert ("only this layer" in runner("export", "m.h5", "-o", "out", "--format", "transformers").err) == warns


def test_an_export_for_transformers_has_the_specs_classes_end_token_and_spaces(runner, classifier):
    def exported(text, name):
        shutil.rmtree("out", ignore_errors=True)
        runner("export", write("s.yaml", text), "--untrained", "-o", "out", "--format", "transformers")
        return json.loads(Path("out", name).read_text())

    renamed = CLASSIFIER.replace("y: scores, raw: scores", "raw: scores, y: scores")
    renamed = renamed.replace("classes: ./model", "classes: [p, q, r], map: {yes: p, no: q, maybe: r}")
    assert exported(renamed, "config.json")["id2label"] == {"0": "p", "1": "q", "2": "r"}

    model = write_checkpoint("writer", "gpt2").absolute()
    write(model / "tokenizer_config.json", '{"eos_token": "<pad>"}')
    text = spec_text(model, [["the cat"]], ", head=true").replace("split: none", "eos: true")
    text += "loss: sum(y)\noutputs: {x: y}\n"
    assert exported(text, "config.json")["eos_token_id"] == [2, 1]
    assert exported(text, "tokenizer_config.json")["add_prefix_space"]


def test_a_spec_finds_and_resumes_its_run_without_the_models_files(runner):
    write_checkpoint("model", "vit")
    rows = [{"x": str(write_picture(f"{name}.png", seed=name)), "y": name} for name in ("yes", "no")]
    write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    text = CLASSIFIER.replace("pieces, field: [a, b], tokenizer: ./model, split: none", "image, processor: ./model")
    runner("train", spec := write("s.yaml", text), "--out", "whole", *REFERENCE)
    runner("train", spec, *sets("train.epochs=1"), *REFERENCE)
    shutil.rmtree("model")
    other = sets("inputs.x.processor=./other")
    assert "has changed" in runner("train", spec, "--resume", *other, *REFERENCE, status=2).err
    runner("train", spec, "--resume", *REFERENCE)
    assert predictions(runner, spec) == predictions(runner, "whole")
    runner("compare", spec)
    assert "no folder" in runner("train", spec, *REFERENCE, status=2).err


@pytest.mark.parametrize("case", ["gpt2", "bert-example"])
def test_a_text_past_the_positions_is_refused_where_no_window_can_help(runner, case):
    text = spec_text(write_checkpoint("model", case), [["a"], ["the " * 40]], ", head=true") + "loss: sum(y)\n"
    assert (
        "more pieces than the model's 32 positions" in runner("train", write("s.yaml", text), *REFERENCE, status=2).err
    )


def test_pictures_of_any_kind_and_size_go_through_the_processor(runner):
    model, colour = write_checkpoint("model", "resnet").absolute(), write_picture("colour.png")
    grey = Image.open(colour).convert("L")
    grey.save("grey.png")
    grey.convert("RGB").save("three.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("deep.png")
    paths = [Path(name).absolute() for name in ("three.png", "grey.png", "deep.png")]
    first, *others = run(model, [*paths, write_picture("small.png", 7, 5)])[0]["x"]
    assert [np.array_equal(first, one) for one in others] == [True, True, False]

    spec = write("s.yaml", spec_text(model, [colour]) + "loss: sum(y[-1])\n")
    assert "[batch, 3, 40, 40]" in runner("check", spec, "--set", "inputs.x.shape=[3, 40, 40]").out
    plain = sets("inputs.x.processor=null", "inputs.x.shape=[3, 20, 20]")
    assert "is not resized and normalised" in runner("check", spec, *plain).err
    (model / "preprocessor_config.json").write_text('{"image_processor_type": "DetrImageProcessor"}')
    assert "names DetrImageProcessor" in runner("check", spec, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pairs", "instructions", "fashion-transfer", "wnut-transformer"])
def test_the_experiments_pass_gradcheck_on_tiny_models(runner, monkeypatch, name):
    stand_in_for_the_hub(monkeypatch, "hub")
    assert runner("gradcheck", ROOT / "experiments" / f"{name}.yaml", "--synthetic", "--json", *REFERENCE).json[
        "passed"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "options"), EXPORTS[1:])
def test_onnx_runtime_gives_our_scores(runner, case, options):
    onnxruntime = pytest.importorskip("onnxruntime")
    examples, scores = tuned(runner, case, options)
    runner("export", "run", "-o", "m.onnx")
    feeds, session = run(Path("again").absolute(), examples)[0], onnxruntime.InferenceSession("m.onnx")
    keys = {"x": "x", "x_segments": "x.segments", "x_lengths": "piece.lengths"}
    given = {one.name: feeds[keys[one.name]] for one in session.get_inputs()}
    given = {name: x.astype(np.int64) if x.dtype.kind == "i" else x for name, x in given.items()}
    assert_allclose(session.run(["y"], given)[0], scores, atol=1e-4 * np.abs(scores).max())
