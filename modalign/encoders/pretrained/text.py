"""Pretrained text encoders: BERT-like and sentence-transformers models, and CLIP's and SigLIP's towers."""

from itertools import batched
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from modalign.encoders.batching import as_list
from modalign.encoders.pretrained.base import PretrainedEncoder, only_set, side_by_side
from modalign.encoders.pretrained.sentences import (
    SentenceHead,
    declared_prompt,
    missing_pooling,
)
from modalign.encoders.text import TokenizingEncoder
from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.kernels import agree

USUAL_MAX_LENGTH = 512
POOLED_TOGETHER = 32


class PretrainedText(PretrainedEncoder, TokenizingEncoder):
    """One token for each subword, behind the sentence embedding if that is not their mean or the first.

    Args:
        prefix: Put before every text, such as e5's "query: ". By default, the checkpoint's default prompt.
        prompt_name: Use another of the prompts that the checkpoint declares.
        sentence_modules: False reads a sentence-transformers checkpoint as its bare transformer.
            By default, so is one whose pooling file cannot be had; True makes that an error.
    """

    trial_inputs = 2
    float_layers = 0
    reads_padding = False

    def __init__(
        self,
        *arguments: Any,
        prefix: str | None = None,
        prompt_name: str | None = None,
        sentence_modules: bool | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(prefix, str | None) or (prefix is not None and prompt_name is not None):
            raise ModalignError("Give either prefix, as a string, or prompt_name.")
        self.prefix, self.prompt_name, self.sentence_modules = prefix, prompt_name, sentence_modules
        super().__init__(*arguments, **options)

    def load_model(self, dtype: torch.dtype) -> Any:
        model = self.load_tower(dtype)
        settings = self.checkpoint.settings("sentence_bert_config.json")
        self._load_tokenizer(model, settings.get("max_seq_length"))
        self.missing_pooling = None
        if self.sentence_modules is None:
            self.missing_pooling = missing_pooling(self.checkpoint)
            self.sentence_modules = not self.missing_pooling
        self.lowercase = self.sentence_modules and bool(settings.get("do_lower_case"))
        if self.prefix is None and (self.sentence_modules or self.prompt_name):
            self.prefix = declared_prompt(self.checkpoint, self.prompt_name)
        prompt_tokens = len(self.tokenize([""])[0]) - self.has_end_token if self.prefix else 0
        follows = self.sentence_modules and not self.layers and not self.aligned
        self.head = SentenceHead.of(self.checkpoint, prompt_tokens) if follows else SentenceHead()
        return model

    def load_tower(self, dtype: torch.dtype) -> Any:
        # T5's encoder is often published without its decoder.
        stored_as = (self.checkpoint.config().architectures or [""])[0]
        if stored_as.endswith("EncoderModel") and hasattr(transformers, stored_as):
            return self.checkpoint.model(getattr(transformers, stored_as), dtype)
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        return (
            model.get_encoder()
            if model.config.is_encoder_decoder
            else getattr(model, "language_model", model)
        )

    def _load_tokenizer(self, model: Any, declared_limit: int | None) -> None:
        self.tokenizer = self.checkpoint.tokenizer()
        # RoBERTa and MPNet count positions from after the padding id.
        table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
        reserved = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        positions = getattr(model.config, "max_position_embeddings", None) or -1  # -1 is XLNet's "no limit".
        limit = positions - reserved if positions > 0 else USUAL_MAX_LENGTH
        self.max_length = min(limit, self.tokenizer.model_max_length, declared_limit or limit)
        self.has_end_token = self.tokenizer("a")["input_ids"][-1] in self.tokenizer.all_special_ids

    def try_out(self, batch: Tokens) -> Tokens:
        """Some models, such as FNet and ConvBERT, let padding reach real tokens. They never get any."""
        if self.aligned:
            return self.forward(*batch)
        ids, mask = batch
        padded, filled = (
            self._run(each, mask) for each in (self._padded(ids, mask), ids.where(mask, ids[-1:, -1:]))
        )
        if padded.shape[:2] != mask.shape:
            raise ValueError("it does not give one token for each subword")
        length = int(mask[0].sum())
        alone = self._run(ids[:1, :length], mask[:1, :length])
        ignores_content = torch.allclose(padded[mask], filled[mask], atol=1e-5)
        self.reads_padding = not (ignores_content and agree([padded[:1, :length]], [alone], self.model.dtype))
        return self.forward(*batch) if self.reads_padding else self.head(Tokens(padded, mask))

    def preprocessing(self) -> dict[str, Any]:
        return only_set(
            prefix=self.prefix, lowercase=self.lowercase, head=self.head.identity, unpadded=self.reads_padding
        )

    def settings(self) -> dict[str, Any]:
        settings = only_set(prefix=self.prefix) if self.prompt_name is None else {}
        if self.missing_pooling or self.head.leads or self.lowercase:  # Later loads must read it alike.
            settings["sentence_modules"] = self.sentence_modules
        return settings

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        self.tokenizer.save_pretrained(folder)
        edits = only_set(prefix=self.prefix, lowercase=self.lowercase)
        return {"kind": "tokenizer", "max_length": self.max_length, **edits}

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        texts = [(self.prefix or "") + text for text in texts]
        texts = [text.lower() for text in texts] if self.lowercase else texts
        encoded = self.tokenizer(
            texts, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        # A tokenizer that adds no special token, as GPT-2's, makes nothing of an empty text.
        return [ids or [self.tokenizer.eos_token_id or 0] for ids in encoded["input_ids"]]

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, N, D]."""
        if not self.reads_padding or torch.compiler.is_exporting():
            return self.head(Tokens(self._run(self._padded(inputs, mask), mask), mask))
        lengths = mask.sum(1)
        rows: dict[int, Tensor] = {}
        for length in lengths.unique().tolist():
            members = (lengths == length).nonzero()[:, 0]
            rows |= dict(
                zip(
                    members.tolist(), self._run(inputs[members, :length], mask[members, :length]), strict=True
                )
            )
        return self.head(Tokens.pad([rows[member] for member in range(len(mask))]))

    def _run(self, ids: Tensor, mask: Tensor) -> Tensor:
        return side_by_side(self.hidden_states(input_ids=ids, attention_mask=mask.long()))

    def sentence_embedding(self, texts: Any) -> Tensor:
        """Strings, or this encoder's `Tokens` of them -> [n, D], as sentence-transformers' `encode` gives.

        Where the checkpoint declares no pooling, it is the mean. An aligned tower gives its embedding.
        """
        if self.missing_pooling:
            raise ModalignError(f"The pooling is unknown: {self.missing_pooling}")
        if isinstance(texts, Tokens):
            if not len(texts.values):
                return texts.mean()
            return texts.values[:, 0].clone() if self.aligned else self.head.embedding(texts)
        # Pooled a few at a time, so that the tokens of all texts are never in memory.
        embeddings = [
            self.sentence_embedding(Tokens.pad(pooled))
            for rows in self.stream(as_list(texts, "text"))
            for pooled in batched(rows, POOLED_TOGETHER, strict=False)
        ]
        return torch.cat(embeddings) if embeddings else torch.empty(0, self.width)

    def _padded(self, ids: Tensor, mask: Tensor) -> Tensor:
        return ids.masked_fill(~mask, self.tokenizer.pad_token_id or 0)


def _behind_embedding(embedding: Tensor, words: Tensor, mask: Tensor) -> Tokens:
    return Tokens.join([Tokens.unmasked(embedding[:, None].float()), Tokens(words.float(), mask)])


class SiglipText(PretrainedText):
    aligned = True
    batch_elements = 256  # Each text is padded to the full length inside.
    trial_inputs = 1

    def load_tower(self, dtype: torch.dtype) -> Any:
        config = self.checkpoint.config().get_text_config()
        return self.checkpoint.model(transformers.SiglipTextModel, dtype, config=config)

    def load_model(self, dtype: torch.dtype) -> Any:
        model = super().load_model(dtype)
        self.max_length = model.config.max_position_embeddings
        return model

    def try_out(self, batch: Tokens) -> Tokens:
        return self.forward(*batch)

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return super().tokenize([text.lower() for text in texts])  # As both generations were trained.

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        return {**super().save_preprocessing(folder), "lowercase": True}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, 1 + N, D]. SigLIP attends to its padding, and pools the last place."""
        fill = (0, self.max_length - inputs.shape[1])
        ids = self._padded(F.pad(inputs, fill), F.pad(mask, fill))
        if not self.aligned:
            return Tokens(side_by_side(self.hidden_states(input_ids=ids))[:, : mask.shape[1]], mask)
        output = self.model(input_ids=ids)
        head = getattr(self.model, "text_model", self.model).head
        words = output.last_hidden_state[:, : mask.shape[1]].contiguous()
        return _behind_embedding(output.pooler_output, head(words), mask)


class ClipText(PretrainedText):
    aligned = True
    model_class = "CLIPTextModelWithProjection"

    def load_tower(self, dtype: torch.dtype) -> Any:
        whole = self.checkpoint.config()
        config = whole.get_text_config()
        config.projection_dim = whole.projection_dim
        return self.checkpoint.model(getattr(transformers, self.model_class), dtype, config=config)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, 1 + N, D]."""
        if not self.aligned:
            return super().forward(inputs, mask)
        output = self.model(input_ids=inputs, attention_mask=mask)
        return _behind_embedding(
            output.text_embeds, self.model.text_projection(output.last_hidden_state), mask
        )


class ClapText(ClipText):
    model_class = "ClapTextModelWithProjection"

    def _load_tokenizer(self, model: Any, declared_limit: int | None) -> None:
        super()._load_tokenizer(model.text_model, declared_limit)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, 1 + N, D]. Each word takes the path of the first, the embedding."""
        if not self.aligned:
            return super().forward(inputs, mask)
        hidden = self.model.text_model(
            input_ids=self._padded(inputs, mask), attention_mask=mask
        ).last_hidden_state
        pooler = self.model.text_model.pooler
        words = self.model.text_projection(pooler.activation(pooler.dense(hidden)))
        return _behind_embedding(words[:, 0], words, mask)
