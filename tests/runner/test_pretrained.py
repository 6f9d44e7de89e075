"""The `pieces` input and `pretrained`, on tiny models. Nothing here reaches the network."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import specs
from engine.core import graph, sizes
from engine.core.errors import EngineError
from engine.ops.contraction import Contract
from runner import PieceBatch, RunnerError
from runner.files.model import ModelFile
from specs.pretrained.tokenizer import Tokenizer
from tests.fixtures.pretrained.record import RECORDED
from tests.runner.tiny_models import FAMILIES, POSITIONS, SENTENCES, WIDTH, layers_of, spec_text, write_model

TAGGER = """\
vars: {name: model}
data: {train: train.conllu, valid: train.conllu}
inputs:
  pieces: {type: pieces, field: form, tokenizer: "${name}"}
  upos: tags
graph:
  encoder: pretrained(pieces, model="${name}")
  h: pool_pieces(scalar_mix(encoder, dropout=0.2), pieces, mode="mean")
  scores: linear(h, size=upos.vocab_size)
loss: cross_entropy(scores, upos)
metrics: {upos: "accuracy(scores, upos)"}
outputs: {upos: scores}
train:
  epochs: 3
  batch: 2
  lr: 0.1
  groups: {encoder/*: {lr: 0.02, frozen_epochs: 1}}
"""


class Hub:
    """Serves the folder `served` under any name, and notes what is asked for."""

    def __init__(self):
        self.asked, self.failure = [], None

    def download(self, repository, name, revision):
        self.asked.append((repository, revision, name))
        if self.failure or not Path("served", name).exists():
            raise self.failure or errors.EntryNotFoundError(name)
        return str(Path("served", name).absolute())


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, revision: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    return hub


@pytest.fixture
def tagger():
    tags = {"the": "DET", "a": "DET", "cats": "NOUN", "café": "NOUN", "sat": "VERB"}
    sentences = [*SENTENCES, ["a", "cats", "sat"] * 6]  # the last needs windows
    lines = [
        [f"{at}\t{word}\t_\t{tags.get(word.lower(), 'X')}" + "\t_" * 6 + "\n" for at, word in enumerate(words, 1)]
        for words in sentences
    ]
    Path("train.conllu").write_text("".join("".join(one) + "\n" for one in lines), "utf-8")
    Path("tagger.yaml").write_text(TAGGER)
    return "tagger.yaml"


def words_of(feeds, row=0):
    count = feeds["time.lengths"][row]
    places = zip(feeds["pieces.offsets"][row, :count], feeds["pieces.lens"][row, :count], strict=True)
    return [feeds["pieces"][row, at : at + size].tolist() for at, size in places]


def edit(path, change):
    settings = json.loads(Path(path).read_text("utf-8"))
    change(settings)
    Path(path).write_text(json.dumps(settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_and_layers_are_those_of_transformers(family):
    feeds, found = layers_of(write_model("model", family), SENTENCES)
    for row, peer in enumerate(json.loads(RECORDED.read_text())[family]):
        ids, words, count = peer["ids"], peer["words"], len(SENTENCES[row])
        assert feeds["pieces"][row].tolist() == ids + [0] * (found.shape[1] - len(ids))
        assert feeds["piece.lengths"][row] == len(ids)
        assert feeds["pieces.offsets"][row].tolist() == [*map(words.index, range(count)), *[-1] * (4 - count)]
        assert feeds["pieces.lens"][row].tolist() == [*map(words.count, range(count)), *[-1] * (4 - count)]
        assert_allclose(found[row, : len(ids)], peer["layers"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_odd_words(family):
    odd = ["", "\u200b", "[SEP]", "</s>", "<s>", "cafe\u0301", "café", "a b", "\0"]
    feeds, found = layers_of(write_model("model", family), [["a"], []])
    assert feeds["piece.lengths"][1] == 2
    assert np.isfinite(found).all()
    batch = PieceBatch(tokenizer="model")
    batch.add_words(odd)
    (ids,), (offsets,), (lens,) = batch.pieces, batch.offsets, batch.lens
    words = [ids[at : at + size].tolist() for at, size in zip(offsets, lens, strict=True)]
    unknown = [1] if family == "bert" else [3]
    assert words[0] == unknown
    assert family != "bert" or words[1] == words[-1] == unknown  # its normaliser removes these characters
    assert words[5] == words[6]
    assert not {ids[0], ids[-1]} & set(ids[1:-1]), "a word has become a marker"
    with pytest.raises(RunnerError, match="not Unicode"):
        batch.add_words(["\ud800"])


def test_text_is_split_at_spaces():
    feeds, _ = layers_of(write_model("model"), ["the  cats\tsat", ["the", "cats", "sat"]])
    assert words_of(feeds, 0) == words_of(feeds, 1)
    assert [*map(len, words_of(feeds))] == [1, 2, 1]


def test_a_long_sentence_goes_through_windows_whatever_it_is_batched_with():
    """16 positions leave 14 for words. Windows are 8 apart, and a piece has 3 neighbours on each side if it can."""
    starts = {14: [0], 15: [0, 1], 22: [0, 8], 23: [0, 8, 9], 41: [0, 8, 16, 24, 27], 1: [0]}
    random, model = np.random.default_rng(0), write_model("model", "roberta", num_hidden_layers=1)
    sentences = [random.choice(["the", "cat", "sat"], length).tolist() for length in starts]
    _, together = layers_of(model, sentences, dtype="float64")
    windows = [words[at : at + POSITIONS - 2] for words in sentences for at in starts[len(words)]]
    apart = iter(layers_of(model, windows, dtype="float64")[1])
    for words, found in zip(sentences, together, strict=True):
        own = {at: next(apart) for at in starts[len(words)]}
        for piece in range(len(words) + 2):
            at = next((at for at in own if piece <= at + 11), max(own))
            assert_allclose(found[piece], own[at][piece - at], rtol=0, atol=1e-12)
    _, (alone,) = layers_of(model, sentences[3:4], dtype="float64")
    assert_allclose(alone, together[3, : len(alone)], rtol=0, atol=1e-12)


def test_short_sentences_do_not_pay_for_windows():
    model = specs.lower(specs.loads(spec_text(write_model("model", num_hidden_layers=1), SENTENCES)))
    matmuls = [x for x in graph.every_node(model.evaluation.losses.values()) if isinstance(x.op, Contract)]

    def elements(length):
        bound = {sizes.Symbol("batch"): 1, sizes.Symbol("piece"): length}
        return sum(sizes.concrete(sizes.product(x.shape), bound) for x in matmuls)

    for length in (3, POSITIONS):  # six matmuls as wide as the model, one of 12, and the scores of two heads
        assert elements(length) == length * (6 * WIDTH + 12 + 2 * length)
    assert elements(POSITIONS + 8 * 99) == 100 * elements(POSITIONS)


def test_fine_tuning_resuming_and_predicting_without_the_model(runner, tagger, hub):
    start = load_file(write_model("served", num_hidden_layers=1) / "model.safetensors")
    tokenizer = Path("served/tokenizer.json").read_text("utf-8")
    named = ["--set", "vars.name=someone/tiny@v1"]
    updates = {
        name: one["update"] for name, one in runner("check", tagger, *named, "--json").json["parameters"].items()
    }
    assert updates["encoder/embeddings/word_embeddings/weight"] == "sparse"
    read = ("config.json", "tokenizer.json", "tokenizer_config.json")
    assert set(hub.asked) == {("someone/tiny", "v1", name) for name in read}

    runner("train", tagger, *named, "--out", "whole")
    first = runner("train", tagger, *named, "--out", "parts", "--set", "train.epochs=1", "--json").json
    frozen = ModelFile.read(Path("parts/last.h5")).parameters
    shutil.rmtree("served")
    hub.asked.clear()
    last = runner("train", tagger, *named, "--out", "parts", "--resume", "--json").json
    assert last["valid"]["loss"] < first["valid"]["loss"]
    whole, parts = (ModelFile.read(Path(run, "last.h5")).parameters for run in ("whole", "parts"))
    assert all(np.array_equal(whole[name], parts[name]) for name in whole)
    names = list(json.loads(tokenizer)["model"]["vocab"])
    used = "[CLS] [SEP] the cat ##s sat . c ##a ##f ##e o ##n a".split()  # noqa: SIM905
    for part, rows in [
        ("encoder/layer/0/output/dense", range(WIDTH)),
        ("embeddings/word_embeddings", map(names.index, used)),
    ]:
        before = start[f"bert.{part.replace('/', '.')}.weight"]
        assert np.array_equal(frozen[f"encoder/{part}/weight"], before)
        assert np.flatnonzero((whole[f"encoder/{part}/weight"] != before).any(1)).tolist() == sorted(rows)

    runner("export", "parts", "-o", "tagger.h5")
    runner("predict", "tagger.h5", "train.conllu", "-o", "tagged.conllu")
    gold, tagged = (
        [line.split("\t")[3] for line in Path(name).read_text("utf-8").splitlines() if line]
        for name in ("train.conllu", "tagged.conllu")
    )
    assert np.mean(np.equal(gold, tagged)) == pytest.approx(last["valid"]["upos"])
    assert not hub.asked


def test_a_saved_model_teaches_and_starts_others_without_its_files(runner, tagger):
    write_model("model", num_hidden_layers=0)
    runner("export", tagger, "--untrained", "-o", "teacher.h5")
    Path("model").rename("gone")
    runner("evaluate", "teacher.h5", "train.conllu")
    Path("student.yaml").write_text("""\
data: {train: train.conllu}
inputs:
  pieces: {type: pieces, field: form, tokenizer: gone}
lookups:
  table: {rows: pieces.vocab_size, shape: [8]}
graph:
  h: pool_pieces(table[pieces], pieces)
loss: mse(h, model("teacher.h5", "h"))
load: [{path: teacher.h5, rename: {encoder/embeddings/word_embeddings/weight: table}, strict: false}]
train: {lr: 0.1}
""")
    first, last = (
        runner("train", "student.yaml", "--set", f"train.epochs={epochs}", "--json").json["train"]["loss"]
        for epochs in (1, 10)
    )
    assert last < first / 2


@pytest.mark.parametrize("flags", [[], ["--synthetic"]])
def test_gradients(runner, tagger, flags):
    write_model("model", num_hidden_layers=int(not flags), max_position_embeddings=6)
    assert runner("gradcheck", tagger, *flags, "--json").json["passed"]


def test_a_folder_is_found_from_the_file_that_names_it(tagger, monkeypatch):
    near, far = (write_model(name).absolute() for name in ("project/model", "model"))
    path = Path(shutil.move(tagger, "project")).absolute()
    for overrides, folder in [([], near), (["vars.name=model"], far)]:
        spec = specs.load(path, overrides)
        assert spec.inputs["pieces"].tokenizer == str(folder)
        assert spec.flat()["graph.encoder"] == f'pretrained(pieces, model="{folder}")'
        assert specs.loads(spec.text).text == spec.text
    mapping = specs.load(path, ["graph.encoder={type: pretrained, pieces: pieces, model: model, dropout: 0}"])
    assert mapping.flat()["graph.encoder.model"] == str(far)
    write_model(far, "roberta")
    with pytest.raises(specs.SpecError, match="does not fit"):
        specs.lower(mapping)


def test_words_share_time_and_each_field_has_its_own_axes():
    write_model("model")
    inputs = "{type: pieces, tokenizer: model, field: %s}"
    text = f"inputs: {{a: {inputs % 'a'}, b: {inputs % 'b'}, words: {{type: tokens, field: b}}}}\nloss: sum(a.lens)"
    found = specs.lower(specs.loads(text)).training.inputs
    shapes = {name: str(found[name].shape[1]) for name in ("a", "b", "a.offsets", "b.lens", "words")}
    assert shapes == {
        "a": "a.piece",
        "b": "b.piece",
        "a.offsets": "a.time",
        "b.lens": "words.time",
        "words": "words.time",
    }


def test_a_word_list_and_weights_in_several_files():
    model = write_model("model")
    _, expected = layers_of(model, SENTENCES)
    pieces = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    (model / "vocab.txt").write_bytes("".join(f"{piece} \r\n" for piece in pieces).encode("utf-8-sig"))
    weights = load_file(model / "model.safetensors")
    places = {name: f"part{at % 2}.safetensors" for at, name in enumerate(weights)}
    for part in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == part}, model / part)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (model / "tokenizer.json").unlink()
    (model / "model.safetensors").unlink()
    assert np.array_equal(layers_of(model, SENTENCES)[1], expected)


def configured(**changes):
    return lambda: edit("model/config.json", lambda config: config.update(changes))


def with_weight(change):
    def apply():
        weights, name = load_file("model/model.safetensors"), "bert.encoder.layer.1.output.dense.bias"
        save_file({**weights, name: change(weights[name])}, "model/model.safetensors")

    return apply


def replaced(name, contents=None):
    return lambda: Path("model", name).unlink() if contents is None else Path("model", name).write_bytes(contents)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (configured(model_type="t5"), "has `model_type` t5"),
        (configured(auto_map={"AutoModel": "own.Model"}), "code is never run"),
        (configured(position_embedding_type="relative_key"), "`position_embedding_type`"),
        (configured(is_decoder=True), "`is_decoder`"),
        (configured(hidden_act="mish"), "`hidden_act` mish"),
        (configured(num_attention_heads=3), "among 3 heads"),
        (configured(num_hidden_layers=10**9), "`num_hidden_layers`"),
        (configured(hidden_size="8"), "`hidden_size`"),
        (configured(max_position_embeddings=2), "fewer than 3 positions"),
        (configured(vocab_size=9), "it has 65 pieces, and the model 9"),
        (configured(intermediate_size=5), "shape [12, 8], but config.json calls for [5, 8]"),
        (configured(num_hidden_layers=3), "cannot read encoder.layer.2.attention.self.query.weight"),
        (with_weight(lambda x: x * np.nan), "NaN or infinity"),
        (with_weight(lambda x: x.astype("int8")), "quantised"),
        (replaced("config.json"), "has no config.json"),
        (replaced("config.json", b"{"), "not valid JSON"),
        (replaced("config.json", b"[]"), "a JSON object"),
        (replaced("config.json", b"\xff\xfe"), "not UTF-8"),
        (replaced("tokenizer.json"), "no tokenizer.json or vocab.txt"),
        (replaced("tokenizer.json", b"{}"), "not a usable tokenizer"),
        (lambda: edit("model/tokenizer.json", lambda x: x.update(post_processor=None)), "one marker before"),
        (lambda: Path("model/model.safetensors").rename("model/pytorch_model.bin"), "pickle files are never read"),
        (replaced("model.safetensors", b"version https://git-lfs"), "no safetensors file"),
        (lambda: replaced("model.safetensors", Path("model/model.safetensors").read_bytes()[:-9])(), "cut short"),
    ],
)
def test_a_faulty_model_is_refused_at_its_line(runner, tagger, damage, said):
    write_model("model")
    damage()
    error = runner("train", tagger, status=2).err
    assert said in error
    assert "tagger.yaml:7:" in error
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("inputs.pieces.tokenizer=other", "only one of it and the model's own has 'cat' as piece 5"),
        ("inputs.pieces.tokenizer=./absent", "there is no folder"),
        ("inputs.pieces.tokenizer=null", "needs `tokenizer`"),
        ('graph.encoder=pretrained(upos, "model")', "needs a whole input of type `pieces`"),
        ('graph.encoder=pretrained(pieces[:, 1:], "model")', "needs a whole input of type `pieces`"),
        ("graph.encoder=pretrained(pieces, model)", "text needs quotes"),
        ("graph.encoder=pretrained(pieces, 3)", "needs text"),
        ('graph.encoder=pretrained(pieces, "model", init=zeros)', "`init` cannot apply"),
        ("graph.h=pool_pieces(encoder, pieces)", "`scalar_mix`"),
        ("graph.h=encoder[-1]", "[batch, piece"),
        ("graph.h=upos.offsets", "only a whole input of type `pieces`"),
        ("outputs.pieces=scores", "give the output another name"),
    ],
)
def test_faulty_specs(runner, tagger, override, said):
    write_model("model")
    edit(write_model("other") / "tokenizer.json", lambda x: x["model"]["vocab"].update(cat=6, sat=5))
    assert said in runner("check", tagger, "--set", override, status=2).err


def test_a_hub_that_fails_and_an_extra_that_is_missing(runner, tagger, hub, monkeypatch):
    for hub.failure, said in [(errors.LocalEntryNotFoundError(""), "cannot be reached"), (OSError("full"), "full")]:
        error = runner("check", tagger, status=2).err
        assert "tagger.yaml:7:" in error
        assert "cannot get config.json of model: " in error
        assert said in error
    hub.failure = errors.LocalEntryNotFoundError("")
    hub.failure.__cause__ = OSError()
    hub.failure.__cause__.response = SimpleNamespace(status_code=404)  # as a mirror answers
    assert "model has no config.json" in runner("check", tagger, status=2).err
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install "gradspec[pretrained]"' in runner("check", tagger, status=2).err


def test_a_tokenizers_with_another_interface_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", SimpleNamespace(__version__="1.0.0"))
    with pytest.raises(EngineError, match=r"tokenizers 1\.0\.0 is installed, but a version below 1 is needed"):
        Tokenizer("{}", "a tokenizer")
