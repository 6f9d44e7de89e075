"""A tiny checkpoint for each family and head, and a way to run one on a text or a picture.

The names and shapes of the weights are those that `transformers` or timm saved when the case was recorded.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import specs
from engine.backends.reference import Reference
from runner import data
from specs.pretrained import hub
from tests.runner.tiny_models import irregular, write_tokenizer

RECORDED = Path(__file__).parents[1] / "fixtures" / "pretrained" / "families.json"
TEXTS = ["The cat\nsat.", " a café"]
CLASSES = {"id2label": {"0": "yes", "1": "no", "2": "maybe"}}

_LAYERS = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
_BERT = _LAYERS | {"vocab_size": 270, "max_position_embeddings": 32, "layer_norm_eps": 0.01}
_ALBERT = _BERT | {"embedding_size": 6, "num_hidden_layers": 3, "num_hidden_groups": 2}
_SQUEEZE = _BERT | {"embedding_size": 8, "q_groups": 2, "post_attention_groups": 2, "output_groups": 1}
_DISTIL = {"vocab_size": 70, "dim": 8, "hidden_dim": 12, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 32}
_ENDS = {"vocab_size": 270, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
_GPT2 = _ENDS | {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
_LLAMA = _ENDS | _LAYERS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6, "rope_theta": 50}
_SLOWED = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 30}
_RESNET = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]}
_VIT = _LAYERS | {"image_size": 12, "patch_size": 4}
_DINO = _VIT | {"image_size": 20, "mlp_ratio": 2}
_TIMM = {
    "input_size": [3, 36, 36],
    "crop_pct": 0.9,
    "interpolation": "bicubic",
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2] * 3,
}


def _heads(model_type, name, config, *heads):
    kinds = {"example": "ForSequenceClassification", "piece": "ForTokenClassification", "masked": "ForMaskedLM"}
    own = {"model_type": model_type, **config, **CLASSES}
    return {f"{model_type}-{head}": own | {"architectures": [name + kinds[head]]} for head in heads or kinds}


def _case(model_type, architecture, config, **changes):
    return {"model_type": model_type, "architectures": [architecture], **config, **CLASSES, **changes}


CONFIGS = {
    **_heads("bert", "Bert", _BERT),
    **_heads("roberta", "Roberta", _BERT | {"pad_token_id": 1}),
    **_heads("xlm-roberta", "XLMRoberta", _BERT | {"type_vocab_size": 1}, "example"),
    **_heads("distilbert", "DistilBert", _DISTIL),
    **_heads("albert", "Albert", _ALBERT),
    **_heads("squeezebert", "SqueezeBert", _SQUEEZE),
    **_heads("gpt2", "GPT2", _GPT2, "example", "piece"),
    **_heads("llama", "Llama", _LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}}, "example", "piece"),
    "gpt2": _case("gpt2", "GPT2LMHeadModel", _GPT2, n_layer=2),
    "llama": _case("llama", "LlamaForCausalLM", _LLAMA, num_hidden_layers=2, tie_word_embeddings=True),
    "llama-3": _case(
        "llama",
        "LlamaForCausalLM",
        _LLAMA,
        rope_scaling={"rope_type": "llama3", **_SLOWED},
        attention_bias=True,
        mlp_bias=True,
    ),
    "resnet": _case("resnet", "ResNetForImageClassification", _RESNET),
    "resnet-early": _case("resnet", "ResNetForImageClassification", _RESNET, downsample_in_bottleneck=True),
    "resnet-basic": _case(
        "resnet", "ResNetForImageClassification", _RESNET, layer_type="basic", downsample_in_first_stage=True
    ),
    "vit": _case("vit", "ViTForImageClassification", _VIT, num_hidden_layers=2),
    "dinov2": _case("dinov2", "Dinov2ForImageClassification", _DINO),
    "dinov2-gated": _case(
        "dinov2", "Dinov2ForImageClassification", _DINO, use_swiglu_ffn=True, image_size=8, qkv_bias=False
    ),
    "timm": {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": _TIMM},
}
PROCESSORS = {
    "resnet": {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 20, "crop_pct": 0.875},
    "vit": {"size": 12, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]},
    "dinov2": {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 15}, "crop_size": 12},
}


@cache
def recorded():
    return json.loads(RECORDED.read_text())


def reads_pictures(config):
    return config.get("model_type", "resnet") in PROCESSORS


def write_settings(folder, config):
    """All the files of a model but its weights."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if (model_type := config.get("model_type")) in PROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[model_type]))
    elif model_type:
        write_tokenizer(folder, model_type)
    return folder


def write_weights(folder, shapes):
    def values(name, shape):
        found = irregular(name, shape)
        if name.endswith("running_var"):
            return found + 1.5
        return found / np.float32(np.sqrt(np.prod(shape[1:]) / 4)) if len(shape) == 4 else found

    save_file(
        {name: values(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def write_checkpoint(folder, case, **changes):
    folder = write_settings(folder, CONFIGS[case] | changes)
    write_weights(folder, {name: [*map(int, shape.split())] for name, shape in recorded()[case]["weights"].items()})
    return folder


def stand_in_for_the_hub(monkeypatch, folder):
    """Serves a tiny checkpoint of the right kind under any name."""

    def download(source, repository, revision, name, witnesses):
        kinds = {"SmolLM": "llama", "resnet": "resnet-basic", "dinov2": "dinov2"}
        case = next((case for part, case in kinds.items() if part in repository), "bert-piece")
        model = Path(folder, repository).absolute()
        tags = {"id2label": {"0": "O", "1": "B-PER", "2": "I-PER"}}
        return next((model if model.exists() else write_checkpoint(model, case, **tags)).glob(name), None)

    monkeypatch.setattr(hub, "_download", download)


def write_picture(path, height=41, width=58, seed="picture"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("PIL.Image").fromarray((irregular(seed, (height, width, 3)) * 127 + 128).astype(np.uint8)).save(
        path
    )
    return Path(path).absolute()


def sample(values):
    """Some values from all over an array."""
    return np.ravel(values)[np.linspace(0, np.size(values) - 1, min(np.size(values), 24)).astype(int)]


def spec_text(model, examples, options="", dtype="float32"):
    """A spec that runs a model on pairs of texts, on single texts, or on the pictures at some paths."""
    if isinstance(examples[0], Path):
        rows, x = [{"x": str(path)} for path in examples], f'type: image, processor: "{model}"'
    else:
        rows = [dict(zip("ab", texts, strict=False)) for texts in examples]
        x = f'type: pieces, field: [{", ".join(rows[0])}], split: none, tokenizer: "{model}"'
    return f"""\
dtype: {dtype}
data: {{train: {json.dumps(rows, ensure_ascii=False)}}}
inputs: {{x: {{{x}}}}}
graph:
  y: pretrained(x, "{model}"{options})
"""


def run(model, examples, layers=0, backend=None):
    """The feeds of the examples as one batch; and a list of that many hidden states, or with 0 of the head's scores."""
    entries = "".join(f"  layer{number}: y[{number}]\n" for number in range(layers - 1)) + "  last: y[-1]\n"
    text = spec_text(model, examples) + entries if layers else spec_text(model, examples, ", head=true")
    spec = specs.loads(text + "loss: 0\n")
    dataset = data.load(spec)
    graph = specs.lower(spec, dataset.encoders.facts()).evaluation
    feeds = dataset.splits["train"].batch(np.arange(len(examples))).feeds
    return feeds, (backend or Reference()).compile([entry.value for entry in graph.entries.values()])(feeds)
