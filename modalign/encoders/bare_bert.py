"""One short text through a BERT checkpoint, without transformers, whose import is most of a cold search.

It takes the very steps that the transformers model takes, so the tokens are equal to the last bit.
"""

import json
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from modalign.encoders.hub import Checkpoint
from modalign.encoders.int8 import BLOCK, Int8Product, uses_int8
from modalign.encoders.loading import EncoderSpec
from modalign.encoders.text import TokenizingEncoder
from modalign.encoders.tokens import Tokens
from modalign.hardware import compute_dtype
from modalign.kernels import MIN_ROWS, attend_unmasked

CPU = torch.device("cpu")
# A spec records any prompt, pooling or layer that makes an encoder more than its transformer.
PLAIN_OPTIONS: tuple[dict[str, Any], ...] = ({}, {"sentence_modules": False})


def bare_bert_for(spec: EncoderSpec, text: str, precision: str) -> BareBert | None:
    """The encoder that `spec` names, on the CPU, if it is a plain BERT and `text` is short and ASCII."""
    options = dict(spec.options)
    int8 = uses_int8(spec.name, precision, CPU, options.pop("int8", None))
    if not (spec.revision and options in PLAIN_OPTIONS and text.isascii()):
        return None
    encoder = _open(spec.name, spec.revision, torch.int8 if int8 else compute_dtype(precision, CPU))
    return encoder if encoder and len(encoder.tokenize([text])[0]) <= encoder.max_length else None


@lru_cache(maxsize=1)
def _open(name: str, revision: str, dtype: torch.dtype) -> BareBert | None:
    checkpoint = Checkpoint(name, revision)
    try:
        return BareBert(checkpoint, dtype)
    except Exception:  # tokenizers raises no narrower type. transformers reads it, or says what is wrong.
        return None


class BareBert(TokenizingEncoder):
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, tokenizing = (
            json.loads((checkpoint.folder / name).read_bytes())
            for name in ("config.json", "tokenizer_config.json")
        )
        kind = self.config["model_type"], self.config["hidden_act"], bool(self.config.get("is_decoder"))
        if kind != ("bert", "gelu", False) or not str(tokenizing["tokenizer_class"]).startswith(
            "BertTokenizer"
        ):
            raise ValueError("not a plain BERT")
        self.tokenizer = Tokenizer.from_str((checkpoint.folder / "tokenizer.json").read_text("utf-8"))
        self.tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=tokenizing.get("do_lower_case", True)
        )
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.width = self.config["hidden_size"]
        self.max_length = min(  # From MIN_ROWS on, the transformers model takes other kernels.
            MIN_ROWS - 1,
            self.config["max_position_embeddings"],
            tokenizing.get("model_max_length") or MIN_ROWS,
            checkpoint.settings("sentence_bert_config.json").get("max_seq_length") or MIN_ROWS,
        )
        self.dtype = torch.float32 if dtype == torch.int8 else dtype
        self.weights = load_file(checkpoint.folder / "model.safetensors")
        self.int8_product = (
            cache(lambda name: Int8Product(*self._affine(name))) if dtype == torch.int8 else None
        )
        self.forward(*Tokens.unmasked(torch.zeros(1, 1, dtype=torch.long)))  # Are all weights there?

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [1, N] -> Tokens [1, N, D]."""
        word, kind, position = (
            self.weights[f"embeddings.{name}_embeddings.weight"][rows].to(self.dtype)
            for name, rows in (("word", inputs), ("token_type", 0), ("position", slice(inputs.shape[1])))
        )
        values = self._norm("embeddings", word + kind + position)
        for number in range(self.config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            query, key, value = (
                self._linear(f"{layer}.attention.self.{part}", values)
                .unflatten(-1, (self.config["num_attention_heads"], -1))
                .transpose(1, 2)
                for part in ("query", "key", "value")
            )
            mixed = attend_unmasked(query, key, value).flatten(2)
            values = self._output(f"{layer}.attention.output", mixed, values)
            hidden = F.gelu(self._linear(f"{layer}.intermediate.dense", values))
            values = self._output(f"{layer}.output", hidden, values)
        return Tokens(values.float(), mask)

    def _output(self, name: str, hidden: Tensor, residual: Tensor) -> Tensor:
        return self._norm(name, self._linear(f"{name}.dense", hidden) + residual)

    def _linear(self, name: str, values: Tensor) -> Tensor:
        if self.int8_product and values.shape[-1] % BLOCK == 0:
            return self.int8_product(name)(values)
        return F.linear(values, *self._affine(name))

    def _norm(self, name: str, values: Tensor) -> Tensor:
        weight, bias = self._affine(f"{name}.LayerNorm")
        return F.layer_norm(values, [self.width], weight, bias, self.config["layer_norm_eps"])

    def _affine(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"].to(self.dtype), self.weights[f"{name}.bias"].to(self.dtype)
