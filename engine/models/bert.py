"""BERT (Devlin et al., 2019). RoBERTa, ALBERT and SqueezeBERT build on it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from engine.core.tensor import Tensor
from engine.models.config import Config
from engine.models.modules import Modules
from engine.models.text import Encoder
from engine.ops.transcendental import tanh


class Bert(Encoder):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    head_modules: ClassVar[tuple[str, ...]] = ("cls", "classifier")
    masked_weight = "cls.predictions.decoder.weight"
    prefix = "bert."
    pooler: ClassVar[str] = "pooler/dense"
    defaults: ClassVar[Mapping[str, Any]] = {}  # of a subclass's configuration, where they are not BERT's

    def __init__(self, config: Config) -> None:
        super().__init__(config := Config({**self.defaults, **config.values}, config.what))
        self.width = self.embedding_width = config.integer("hidden_size", 768)
        self.layers = config.layers("num_hidden_layers", 12)
        self.heads = config.divisor("num_attention_heads", 12, self.width, "heads")
        self.inner_width = config.integer("intermediate_size", 3072)
        self.token_types = config.integer("type_vocab_size", 2)
        self.reads_segments = self.token_types > 1
        self.activation = config.activation("hidden_act", "gelu")
        self.eps = config.number("layer_norm_eps", 1e-12)
        self.dropout = config.rate("hidden_dropout_prob", 0.1)
        self.attention_dropout = config.rate("attention_probs_dropout_prob", 0.1)
        self.classifier_dropout = config.rate("classifier_dropout", self.dropout)

    def forward(self, modules: Modules, x: Tensor) -> list[Tensor]:
        found = [x]
        for number in range(self.layers):
            found.append(self.layer(modules, number, found[-1]))
        return found

    def add_and_norm(self, modules: Modules, name: str, x: Tensor, change: Tensor) -> Tensor:
        return modules.layer_norm(name, x + modules.dropout(change, self.dropout), self.eps)

    def layer(self, modules: Modules, number: int, x: Tensor) -> Tensor:
        name = f"encoder/layer/{number}"
        projections = [f"{name}/attention/self/{part}" for part in ("query", "key", "value")]
        mixed = modules.self_attention(projections, x, self.heads, self.attention_dropout)
        change = modules.linear(f"{name}/attention/output/dense", mixed, self.width, is_attention=True)
        x = self.add_and_norm(modules, f"{name}/attention/output/LayerNorm", x, change)
        inner = self.activation(modules.linear(f"{name}/intermediate/dense", x, self.inner_width))
        change = modules.linear(f"{name}/output/dense", inner, self.width)
        return self.add_and_norm(modules, f"{name}/output/LayerNorm", x, change)

    def masked_scores(self, modules: Modules, last: Tensor) -> Tensor:
        x = self.activation(modules.linear("cls/predictions/transform/dense", last, self.width))
        x = modules.layer_norm("cls/predictions/transform/LayerNorm", x, self.eps)
        return self.word_scores(modules, x, "cls/predictions/bias")

    def scores(self, modules: Modules, x: Tensor, last: Tensor) -> Tensor:
        if self.head == "masked":
            return self.masked_scores(modules, last)
        if self.head == "example":
            last = tanh(modules.linear(self.pooler, last[:, 0], self.width))
        return modules.linear("classifier", modules.dropout(last, self.classifier_dropout), self.classes)
