"""Pretrained text encoders: BERT-like and sentence-transformers models, and CLIP's and SigLIP's towers."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from modalign.encoders.pretrained.base import PretrainedEncoder
from modalign.encoders.text import TokenizingEncoder
from modalign.encoders.tokens import Tokens


class PretrainedText(PretrainedEncoder, TokenizingEncoder):
    """With `sentence_modules` off, a sentence-transformers checkpoint is read as its bare transformer."""

    def __init__(self, *arguments: Any, sentence_modules: bool = True, **options: Any) -> None:
        self.sentence_modules = sentence_modules
        super().__init__(*arguments, **options)

    def load_model(self, dtype: torch.dtype) -> Any:
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        self.width = model.config.hidden_size
        self._load_tokenizer(model)
        return model

    def _load_tokenizer(self, model: Any) -> None:
        self.tokenizer = self.checkpoint.tokenizer()
        # RoBERTa and MPNet count positions from after the padding id.
        table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
        reserved = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        limits = [
            getattr(model.config, "max_position_embeddings", 512) - reserved,
            self.tokenizer.model_max_length,
        ]
        sentence_config = self.checkpoint.folder / "sentence_bert_config.json"
        if sentence_config.exists():
            limits.append(json.loads(sentence_config.read_bytes()).get("max_seq_length") or limits[0])
        self.max_length = min(limits)
        self.has_end_token = self.tokenizer("a")["input_ids"][-1] in self.tokenizer.all_special_ids

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        self.tokenizer.save_pretrained(folder)
        return {"kind": "tokenizer", "max_length": self.max_length}

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(
            texts, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        # A tokenizer that adds no special token, as GPT-2's, makes nothing of an empty text.
        return [ids or [self.tokenizer.eos_token_id or 0] for ids in encoded["input_ids"]]

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, N, D]."""
        output = self.model(input_ids=self._padded(inputs, mask), attention_mask=mask)
        return Tokens(output.last_hidden_state.float(), mask)

    def _padded(self, ids: Tensor, mask: Tensor) -> Tensor:
        return ids.masked_fill(~mask, self.tokenizer.pad_token_id or 0)


def _behind_embedding(embedding: Tensor, words: Tensor, mask: Tensor) -> Tokens:
    return Tokens.join([Tokens.unmasked(embedding[:, None].float()), Tokens(words.float(), mask)])


class SiglipText(PretrainedText):
    aligned = True

    def load_model(self, dtype: torch.dtype) -> Any:
        config = self.checkpoint.config().get_text_config()
        model = self.checkpoint.model(transformers.SiglipTextModel, dtype, config=config)
        self.width = config.projection_size
        self._load_tokenizer(model)
        self.max_length = config.max_position_embeddings
        self.batch_elements = 256  # Each text is padded to the full length inside.
        return model

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return super().tokenize([text.lower() for text in texts])  # As both generations were trained.

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        return {**super().save_preprocessing(folder), "lowercase": True}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, 1 + N, D]. SigLIP attends to its padding, and pools the last place."""
        fill = (0, self.max_length - inputs.shape[1])
        output = self.model(input_ids=self._padded(F.pad(inputs, fill), F.pad(mask, fill)))
        head = getattr(self.model, "text_model", self.model).head
        words = output.last_hidden_state[:, : mask.shape[1]].contiguous()
        return _behind_embedding(output.pooler_output, head(words), mask)


class ClipText(PretrainedText):
    aligned = True

    def load_model(self, dtype: torch.dtype) -> Any:
        whole = self.checkpoint.config()
        config = whole.get_text_config()
        config.projection_dim = self.width = whole.projection_dim
        model = self.checkpoint.model(transformers.CLIPTextModelWithProjection, dtype, config=config)
        self._load_tokenizer(model)
        return model

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, 1 + N, D]."""
        output = self.model(input_ids=inputs, attention_mask=mask)
        return _behind_embedding(
            output.text_embeds, self.model.text_projection(output.last_hidden_state), mask
        )
