"""A language model behind a fusion module: prompts, the caption loss and generation."""

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.language.adapters import Adapters
from modalign.language.losses import packed_loss, plain_loss, shared_encoder_loss
from modalign.language.packing import pack
from modalign.language.probe import fast_loss_is_exact
from modalign.language.symbols import Example, embed, prefix_symbols
from modalign.language.tokenization import CaptionTokenizer, Template
from modalign.progress import note

MAX_CAPTION_TOKENS = 128
DEFAULT_NEW_TOKENS = 32
CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len")
WINDOW_FIELDS = ("sliding_window", "window_size", "attention_chunk_size")


class PromptInputs(TypedDict):
    """Keyword arguments for a transformers model, or for its `generate`."""

    inputs_embeds: Tensor  # [B, L, D]
    attention_mask: Tensor  # [B, L]


class LanguageModel(nn.Module):
    """Reads a prefix of fused tokens inside a prompt. Made by `load_language_model`.

    `model` is the transformers model, `width` its embedding width, and `embedding_scale` the root
    mean square of its input embeddings' entries, which a prefix should match.
    """

    def __init__(
        self, model: Any, tokenizer: Any, settings: dict[str, Any], *, embedding_scale: float, trainable: bool
    ) -> None:
        from transformers import GenerationConfig

        super().__init__()
        self.model = model
        self.encoder_decoder: bool = model.config.is_encoder_decoder
        self.tokenizer = CaptionTokenizer(tokenizer, self.encoder_decoder)
        self.width: int = model.get_input_embeddings().embedding_dim
        self.embedding_scale = embedding_scale
        self.trainable = trainable
        self.pretrained = not trainable
        self._settings = settings
        self._context = _smallest_limit(model.config, CONTEXT_FIELDS)
        # A packed mask replaces a model's sliding window, which is harmless only in rows that fit inside it.
        self._max_row_length = _smallest_limit(model.config, CONTEXT_FIELDS + WINDOW_FIELDS)
        self._noted_cuts = False
        # `generate` fills whatever it is not told from here, so drop the checkpoint's sampling and penalties.
        model.generation_config = GenerationConfig(
            eos_token_id=self.tokenizer.end,
            pad_token_id=self.tokenizer.end,
            decoder_start_token_id=model.generation_config.decoder_start_token_id,
        )
        self.adapters = Adapters(model, settings) if settings.get("lora_rank") else None
        self.train(trainable)

    def settings(self) -> dict[str, Any]:
        """What `load_language_model(..., settings=...)` needs to build this model again, as JSON."""
        return dict(self._settings)

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.trainable)
        if self.adapters:
            self.training = mode
            self.adapters.train(mode)
        return self

    def reset_adapters(self) -> None:
        """Initialise the adapters anew, if there are any, from torch's global seed."""
        if self.adapters:
            self.adapters.reset()

    def save_adapters(self, folder: str | Path) -> None:
        """Write what `peft.PeftModel.from_pretrained(base, folder)` reads."""
        self._require_adapters().save(Path(folder))

    def load_adapters(self, folder: str | Path) -> None:
        """Read adapters of this model's rank and layers. Any others are an error, and change nothing."""
        self._require_adapters().load(Path(folder))

    def content_words(
        self, captions_by_item: Sequence[Sequence[str]], min_items: int = 5
    ) -> tuple[Tensor, list[list[int]]]:
        """Token ids [W] that stand for content words, and each item's places in them, with repeats."""
        ids, places = self.tokenizer.content_words(captions_by_item, min_items)
        return torch.tensor(ids, dtype=torch.long), places

    @torch.no_grad()
    def word_embeddings(self, ids: Tensor | Sequence[int]) -> Tensor:
        """Token ids [W] in, float32 [W, D] out, as the model's first layer reads them."""
        return self.model.get_input_embeddings()(torch.as_tensor(ids, device=self.model.device)).float()

    def check_prompt(
        self,
        modalities: Sequence[str],
        prompt: str | None,
        prefix_tokens: int,
        new_tokens: int = DEFAULT_NEW_TOKENS,
    ) -> None:
        """Raise if the placeholders do not match the modalities, or no room is left for a caption."""
        self._check_length(self.tokenizer.template(modalities, prompt), prefix_tokens, new_tokens)

    def length_to_write(
        self, modalities: Sequence[str], prompt: str | None, prefix_tokens: int, captions: Sequence[str]
    ) -> int:
        """New tokens enough for the longest of `captions`, as far as training and the context allow."""
        self.check_prompt(modalities, prompt, prefix_tokens)
        template = self.tokenizer.template(modalities, prompt)
        longest = self.tokenizer.encode(heapq.nlargest(100, captions, key=len), template.joiner)
        room = self._room_after(len(template.before) + prefix_tokens + len(template.after))
        return int(min(max(DEFAULT_NEW_TOKENS, 1 + max(map(len, longest))), MAX_CAPTION_TOKENS, room))

    def embed_prompt(
        self, prefix: Tokens, modalities: Sequence[str], prompt: str | None = None
    ) -> PromptInputs:
        """Splice the prefix [B, N, D] into the prompt at its first placeholder.

        Padding is on the left for a decoder, which continues the row, and on the right for an encoder.
        """
        template = self.tokenizer.template(modalities, prompt)
        return self._embed(self._splice(template, prefix, new_tokens=1), prefix)

    def caption_loss(
        self,
        prefix: Tokens,
        modalities: Sequence[str],
        captions: Sequence[Sequence[str]],
        prompt: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Prefix [B, N, D] and each item's captions in; summed cross-entropy [B] and token count [B] out.

        Only the captions' tokens and end tokens count. Equal to `plain_caption_loss`, but faster.
        """
        examples, counts = self._examples(prefix, modalities, captions, prompt)
        with self._precision():
            if self._fast_loss_is_exact:
                if self.encoder_decoder:
                    return shared_encoder_loss(self.model, prefix.values, examples), counts
                if rows := pack(examples, self.width, self._max_row_length):
                    return packed_loss(self.model, prefix.values, rows), counts
            return plain_loss(self.model, prefix.values, examples), counts

    def plain_caption_loss(
        self,
        prefix: Tokens,
        modalities: Sequence[str],
        captions: Sequence[Sequence[str]],
        prompt: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The reference for `caption_loss`: one padded row a caption, and logits everywhere."""
        examples, counts = self._examples(prefix, modalities, captions, prompt)
        with self._precision():
            return plain_loss(self.model, prefix.values, examples), counts

    @torch.no_grad()
    def generate(
        self,
        prefix: Tokens,
        modalities: Sequence[str],
        prompt: str | None = None,
        beams: int = 1,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        length_penalty: float = 1.0,
    ) -> list[str]:
        """Prefix [B, N, D] in, one line an item out: greedy, or by beam search."""
        if beams < 1 or max_new_tokens < 1:
            raise ModalignError(
                f"beams and max_new_tokens must be at least 1, not {beams} and {max_new_tokens}."
            )
        rows = self._splice(self.tokenizer.template(modalities, prompt), prefix, max_new_tokens)
        search = {"num_beams": beams, "length_penalty": length_penalty} if beams > 1 else {}
        lines: dict[int, str] = {}
        for items in self._generation_batches(rows):
            with self._precision():
                inputs = self._embed([rows[item] for item in items], prefix)
                ids = self.model.generate(**inputs, **search, max_new_tokens=max_new_tokens)
            lines.update(zip(items, map(self.tokenizer.decode, ids.tolist()), strict=True))
        return [lines[item] for item in range(len(rows))]

    @torch.no_grad()
    def nearest_words(self, values: Tensor, count: int = 3) -> list[list[str]]:
        """Values [N, D] in; for each, the distinct vocabulary words nearest by cosine, best first."""
        table = self.model.get_input_embeddings().weight[: len(self.tokenizer.backend)].float()
        with torch.autocast(table.device.type, enabled=False):
            similarities = values.to(table) @ functional.normalize(table, dim=-1).T
        nearest = []
        for ranking in similarities.argsort(descending=True).cpu().numpy():
            words: list[str] = []
            for index in ranking:
                if len(words) >= count:
                    break
                if (word := self.tokenizer.decode([int(index)])) and word not in words:
                    words.append(word)
            nearest.append(words)
        return nearest

    @cached_property
    def _fast_loss_is_exact(self) -> bool:
        was_training = self.training
        exact = fast_loss_is_exact(self.eval().model, self.tokenizer)
        self.train(was_training)
        if not exact:
            note(
                f"{self._settings['name']} cannot share a prefix between captions, so it runs the slower way."
            )
        return exact

    def _require_adapters(self) -> Adapters:
        if self.adapters is None:
            raise ModalignError(f"{self._settings['name']} was loaded with no adapters.")
        return self.adapters

    def _precision(self) -> AbstractContextManager[Any]:
        # Frozen weights already have their dtype; a caller's autocast would cast them again at each step.
        return nullcontext() if self.trainable else torch.autocast(self.model.device.type, enabled=False)

    def _room_after(self, prompt_tokens: int) -> float:
        """How many tokens the model can write after a prompt of this length."""
        if self.encoder_decoder:
            return self._context - 1 if prompt_tokens <= self._context else 0
        return self._context - prompt_tokens

    def _check_length(self, template: Template, prefix_tokens: int, new_tokens: int) -> None:
        text_tokens = len(template.before) + len(template.after)
        if new_tokens > self._room_after(text_tokens + prefix_tokens):
            raise ModalignError(
                f"The prompt ({text_tokens} tokens), the prefix ({prefix_tokens}) and the caption "
                f"({new_tokens}) are too long for {self._settings['name']}, which reads at most "
                f"{self._context} tokens. Shorten the prompt, or ask for fewer prefix tokens or new tokens."
            )

    def _splice(self, template: Template, prefix: Tokens, new_tokens: int) -> list[list[int]]:
        if prefix.values.shape[-1] != self.width:
            raise ModalignError(
                f"The prefix has width {prefix.values.shape[-1]}, but {self._settings['name']} reads width "
                f"{self.width}. Build the fusion module with output_dim={self.width}."
            )
        symbols = prefix_symbols(prefix.mask)
        self._check_length(template, max(map(len, symbols), default=0), new_tokens)
        return [template.before + row + template.after for row in symbols]

    def _embed(self, rows: Sequence[list[int]], prefix: Tokens) -> PromptInputs:
        embeddings, mask = embed(self.model, rows, prefix.values, left=not self.encoder_decoder)
        return PromptInputs(inputs_embeds=embeddings, attention_mask=mask)

    def _examples(
        self, prefix: Tokens, modalities: Sequence[str], captions: Sequence[Sequence[str]], prompt: str | None
    ) -> tuple[list[Example], Tensor]:
        """Tokenize a batch, and count each item's target tokens."""
        if len(captions) != len(prefix.values) or any(
            isinstance(texts, str) or not texts for texts in captions
        ):
            raise ModalignError(
                f"Give a list of one or more captions for each of the {len(prefix.values)} items."
            )
        template = self.tokenizer.template(modalities, prompt)
        encoded = iter(self.tokenizer.encode([text for texts in captions for text in texts], template.joiner))
        examples, cuts = [], 0
        for row, texts in zip(self._splice(template, prefix, new_tokens=2), captions, strict=True):
            room = int(min(MAX_CAPTION_TOKENS, self._room_after(len(row)))) - 1
            whole = [next(encoded) for _ in texts]
            cuts += sum(len(ids) > room for ids in whole)
            examples.append(Example(row, [[*ids[:room], self.tokenizer.end] for ids in whole]))
        if cuts and not self._noted_cuts:
            self._noted_cuts = True
            note(
                f"Cut {cuts} of a batch's {sum(map(len, captions))} captions, for being longer than "
                f"{MAX_CAPTION_TOKENS} tokens or than the context allows. Later cuts are not reported."
            )
        counts = [sum(map(len, example.captions)) for example in examples]
        return examples, torch.tensor(counts, device=prefix.values.device)

    def _generation_batches(self, rows: Sequence[list[int]]) -> Iterator[list[int]]:
        """All items at once, unless the model may read left padding: then those of each length."""
        lengths = sorted(set(map(len, rows)))
        if len(lengths) > 1 and self._fast_loss_is_exact:
            yield list(range(len(rows)))
        else:
            for length in lengths:
                yield [item for item, row in enumerate(rows) if len(row) == length]


def _smallest_limit(config: Any, fields: Sequence[str]) -> float:
    limits = [getattr(config.get_text_config(), field, None) for field in fields]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=math.inf)
