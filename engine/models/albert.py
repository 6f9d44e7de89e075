"""ALBERT (Lan et al., 2020): BERT with narrow embeddings, and layers that share their weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

from engine.core.tensor import Tensor
from engine.models.bert import Bert
from engine.models.config import MAX_LAYERS, Config
from engine.models.modules import Modules


class Albert(Bert):
    model_types = ("albert",)
    head_modules = ("predictions", "classifier")
    masked_weight = "predictions.decoder.weight"
    prefix = "albert."
    pooler = "pooler"
    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "intermediate_size": 16384,
        "hidden_act": "gelu_new",
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_width = config.integer("embedding_size", 128)
        self.groups = config.integer("num_hidden_groups", 1)  # each is used by a run of layers
        self.group_layers = config.integer("inner_group_num", 1, high=MAX_LAYERS // max(self.layers, 1))
        self.classifier_dropout = config.rate("classifier_dropout_prob", 0.1)

    def forward(self, modules: Modules, x: Tensor) -> list[Tensor]:
        found = [modules.linear("encoder/embedding_hidden_mapping_in", x, self.width)]
        for number in range(self.layers):
            group = f"encoder/albert_layer_groups/{int(number / (self.layers / self.groups))}"
            for inner in range(self.group_layers):
                found.append(self._shared_layer(modules, f"{group}/albert_layers/{inner}", found[-1]))
        return found

    def _shared_layer(self, modules: Modules, name: str, x: Tensor) -> Tensor:
        projections = [f"{name}/attention/{part}" for part in ("query", "key", "value")]
        mixed = modules.self_attention(projections, x, self.heads, self.attention_dropout)
        change = modules.linear(f"{name}/attention/dense", mixed, self.width, is_attention=True)
        x = self.add_and_norm(modules, f"{name}/attention/LayerNorm", x, change)
        inner = self.activation(modules.linear(f"{name}/ffn", x, self.inner_width))
        change = modules.linear(f"{name}/ffn_output", inner, self.width)
        return modules.layer_norm(f"{name}/full_layer_layer_norm", x + change, self.eps)

    def masked_scores(self, modules: Modules, last: Tensor) -> Tensor:
        x = self.activation(modules.linear("predictions/dense", last, self.embedding_width))
        return self.word_scores(modules, modules.layer_norm("predictions/LayerNorm", x, self.eps), "predictions/bias")
