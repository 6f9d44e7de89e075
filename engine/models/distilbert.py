"""DistilBERT (Sanh et al., 2019): BERT's layers under other names, with no token types."""

from engine.core.tensor import Tensor
from engine.models.config import Config
from engine.models.modules import Modules
from engine.models.text import Encoder
from engine.nn.activations import relu


class DistilBert(Encoder):
    model_types = ("distilbert",)
    head_modules = ("pre_classifier", "classifier", "vocab_transform", "vocab_layer_norm", "vocab_projector")
    masked_weight = "vocab_projector.weight"
    prefix = "distilbert."
    eps = 1e-12

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.width = self.embedding_width = config.integer("dim", 768)
        self.layers = config.layers("n_layers", 6)
        self.heads = config.divisor("n_heads", 12, self.width, "heads")
        self.inner_width = config.integer("hidden_dim", 3072)
        self.activation = config.activation("activation", "gelu")
        self.dropout = config.rate("dropout", 0.1)
        self.attention_dropout = config.rate("attention_dropout", 0.1)
        self.classifier_dropout = config.rate("seq_classif_dropout", 0.2)

    def forward(self, modules: Modules, x: Tensor) -> list[Tensor]:
        found = [x]
        for number in range(self.layers):
            found.append(self._layer(modules, f"transformer/layer/{number}", found[-1]))
        return found

    def _layer(self, modules: Modules, name: str, x: Tensor) -> Tensor:
        projections = [f"{name}/attention/{part}_lin" for part in "qkv"]
        mixed = modules.self_attention(projections, x, self.heads, self.attention_dropout)
        x = x + modules.linear(f"{name}/attention/out_lin", mixed, self.width, is_attention=True)
        x = modules.layer_norm(f"{name}/sa_layer_norm", x, self.eps)
        inner = self.activation(modules.linear(f"{name}/ffn/lin1", x, self.inner_width))
        x = x + modules.dropout(modules.linear(f"{name}/ffn/lin2", inner, self.width), self.dropout)
        return modules.layer_norm(f"{name}/output_layer_norm", x, self.eps)

    def scores(self, modules: Modules, x: Tensor, last: Tensor) -> Tensor:
        if self.head == "masked":
            x = self.activation(modules.linear("vocab_transform", last, self.width))
            return self.word_scores(
                modules, modules.layer_norm("vocab_layer_norm", x, self.eps), "vocab_projector/bias"
            )
        if self.head == "piece":
            return modules.linear("classifier", modules.dropout(last, self.dropout), self.classes)
        pooled = relu(modules.linear("pre_classifier", last[:, 0], self.width))
        return modules.linear("classifier", modules.dropout(pooled, self.classifier_dropout), self.classes)
