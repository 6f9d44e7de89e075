"""`init --pretrained`, then `train` with no edit, for each kind of data."""

import json
from pathlib import Path

import pytest

import specs
from tests.data.sentences import TREEBANK
from tests.runner.projects import write
from tests.runner.tiny_checkpoints import write_checkpoint, write_picture

TEXTS = [f"the {'cat' if n % 2 else 'dog'} sat {n} times" for n in range(30)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat(*speakers, role="role", text="content"):
    return {"messages": [{role: speaker, text: f"the {speaker} sat"} for speaker in speakers]}


FILES = {
    "chats.jsonl": lines([chat("user", "assistant"), chat("user", "assistant", "user", "assistant")] * 6),
    "shared.jsonl": lines([chat("system", "human", "gpt", role="from", text="value")] * 12),
    "mixed.jsonl": lines([chat("user", "assistant")] * 12 + [chat("system", "user", "assistant")]),
    "texts.csv": "id,review,pet\n" + "".join(f"{n},{text},{text[4:7]}\n" for n, text in enumerate(TEXTS)),
    "pairs.txt": "first one\tsecond\tscore\n" + "".join(f"{a}\t{a} more\t{n / 7}\n" for n, a in enumerate(TEXTS)),
    "tags.conll": "-DOCSTART- -X- O\n\n" + "Ada NNP B-PER\nsat VBD O\n\n" * 12,
    "tags.conllu": TREEBANK * 6,
    "tags.jsonl": lines({"id": n, "tokens": ["a", "cat"], "ner": ["O", "B-PET"]} for n in range(12)),
    "tasks.jsonl": lines({"instruction": a, "instances": [{"input": "a", "output": a[4:7]}]} for a in TEXTS),
    "answers.csv": "Question,Answer\n" + "".join(f"{text},{text[4:7]}\n" for text in TEXTS),
    "plain.txt": "\n".join(TEXTS),
    "photos.csv": "file,pet\n" + "".join(f"photos/{n % 2}/{n}.png,{'ab'[n % 2]}\n" for n in range(12)),
}
CASES = [
    ("texts.csv", "distilbert-masked", {"x": ("review",), "y": ("pet",)}),
    ("pairs.txt", "bert-masked", {"x": ("first one", "second"), "y": ("score",)}),
    ("tags.conll", "roberta-masked", {"x": ("word",), "y": ("tag",)}),
    ("tasks.jsonl", "llama-3", {"x": ("instruction", "instances.0.output", "instances.0.input")}),
    ("chats.jsonl", "gpt2", {"x": ("messages.0.content", "messages.1.content")}),
    ("photos", "resnet-basic", {"x": ("image",), "y": ("label",)}),
    ("tags.conllu", "bert-masked", {"x": ("form",), "y": ("upos",)}),
    ("tags.jsonl", "bert-masked", {"x": ("tokens",), "y": ("ner",)}),
    ("answers.csv", "gpt2", {"x": ("Question", "Answer")}),
    ("shared.jsonl", "llama", {"x": ("messages.0.value", "messages.2.value", "messages.1.value")}),
    ("plain.txt", "gpt2", {"x": ("text",)}),
    ("photos.csv", "dinov2", {"x": ("file",), "y": ("pet",)}),
]


def write_data(name):
    for number in range(12 if name.startswith("photos") else 0):
        write_picture(f"photos/{number % 2}/{number}.png", 9, 11, seed=str(number % 2))
    if name in FILES:
        write(name, FILES[name])


@pytest.mark.parametrize(
    ("name", "case", "fields"), [*CASES[:6], *(pytest.param(*one, marks=pytest.mark.slow) for one in CASES[6:])]
)
def test_the_spec_reads_the_right_fields_and_trains(runner, name, case, fields):
    write_data(name)
    write_checkpoint("model", case)
    Path("specs").mkdir()
    runner("init", "specs/s.yaml", "--from", name, "--pretrained", "model")
    inputs = specs.load(Path("specs/s.yaml")).inputs
    assert {name: one.fields for name, one in inputs.items() if name != "prompt"} == fields
    runner("train", "specs/s.yaml", "--set", "train.steps=2", "--out", "run", "--device", "reference")
    if "y" not in fields:
        runner("generate", "run", "--prompt", "the cat", "--length", "2", "--device", "reference")


def test_predict_answers_a_prompt_as_generate_does(runner):
    write_checkpoint("model", "gpt2")
    runner("init", "--from", write("answers.csv", FILES["answers.csv"]), "--pretrained", "model")
    runner("export", "answers.yaml", "--untrained", "-o", "m.h5")
    new = write("new.jsonl", lines([{"Question": "the cat"}, {"Question": "a dog " * 200}]))
    predicted = runner("predict", "m.h5", new, "--device", "reference").out.splitlines()
    generated = runner(
        "generate",
        "m.h5",
        "--prompt",
        "the cat",
        "--temperature",
        "0",
        "--length",
        "8",
        "--json",
        "--device",
        "reference",
    ).json["text"]
    assert (answer := json.loads(predicted[0])["Answer"])
    assert generated == f"the cat\n{answer}"
    assert "warning" not in runner("export", "m.h5", "-o", "out", "--format", "transformers").err


def test_a_chat_model_gets_its_own_form_of_prompt_and_a_decoder_may_classify(runner):
    write_checkpoint("model", "llama")
    write("model/chat_template.jinja", "{{ '<|im_start|>assistant' }}")
    runner("init", "--from", write("answers.csv", FILES["answers.csv"]), "--pretrained", "model")
    template = specs.load(Path("answers.yaml")).inputs["x"].template
    assert template == "<|im_start|>user\n{Question}<|im_end|>\n<|im_start|>assistant\n"
    runner("init", "--from", write("texts.csv", FILES["texts.csv"]), "--pretrained", "model", "--target", "pet")
    assert specs.load(Path("texts.yaml")).inputs["y"].type == "label"


@pytest.mark.parametrize(
    ("name", "case", "said"),
    [
        ("photos", "gpt2", "reads text"),
        ("texts.csv", "vit", "reads pictures"),
        ("tags.conll", "vit", "reads pictures"),
        ("tasks.jsonl", "bert-masked", "--target"),
        ("mixed.jsonl", "llama", "as many messages before the assistant's first"),
    ],
)
def test_data_that_does_not_suit_the_model(runner, name, case, said):
    write_data(name)
    write_checkpoint("model", case)
    assert said in runner("init", "s.yaml", "--from", name, "--pretrained", "model", status=2).err
    assert not Path("s.yaml").exists()
