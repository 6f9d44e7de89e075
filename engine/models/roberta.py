"""RoBERTa (Liu et al., 2019) and XLM-R: BERT's layers, with other positions and heads."""

from engine.core.tensor import Tensor
from engine.models.bert import Bert
from engine.models.config import Config
from engine.models.modules import Modules
from engine.nn.activations import gelu
from engine.ops.transcendental import tanh


class Roberta(Bert):
    model_types = ("roberta", "xlm-roberta")
    head_modules = ("lm_head", "classifier")
    masked_weight = "lm_head.decoder.weight"
    prefix = "roberta."

    def __init__(self, config: Config) -> None:
        self.first_position = config.integer("pad_token_id", 1, low=0) + 1
        super().__init__(config)
        self.reads_segments = False

    def masked_scores(self, modules: Modules, last: Tensor) -> Tensor:
        x = modules.layer_norm("lm_head/layer_norm", gelu(modules.linear("lm_head/dense", last, self.width)), self.eps)
        return self.word_scores(modules, x, "lm_head/bias")

    def scores(self, modules: Modules, x: Tensor, last: Tensor) -> Tensor:
        if self.head != "example":
            return super().scores(modules, x, last)
        pooled = tanh(
            modules.linear("classifier/dense", modules.dropout(last[:, 0], self.classifier_dropout), self.width)
        )
        return modules.linear("classifier/out_proj", modules.dropout(pooled, self.classifier_dropout), self.classes)
