"""Token ids through a transformers model, for a loss or a reply, by the fastest way that proves exact."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import batched, chain
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.hardware import upload
from modalign.kernels import attention_for_any_shape, choose_language_attention, weight_state
from modalign.language import probes
from modalign.language.adapters import Adapters
from modalign.language.generation import Beam, Decoder, TransformersDecoder, beam_search
from modalign.language.llama import MAX_WEIGHT_BYTES, Llama
from modalign.language.llama_decoding import LlamaDecoder
from modalign.language.loss import Groups, llama_loss, pack, packed_loss, plain_loss, shared_encoder_loss
from modalign.language.prompts import Example, PromptTokenizer, pad, padding_mask
from modalign.progress import note
from modalign.settings import MAX_LENGTH_PENALTY

DECODING_BATCH_TOKENS = 8_192  # Prompts and beams. It bounds the key-value cache.
CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len")
WINDOW_FIELDS = ("sliding_window", "window_size", "attention_chunk_size")


class PromptInputs(TypedDict):
    """Keyword arguments for a transformers model, or for its `generate`."""

    inputs_embeds: Tensor  # [B, L, D]
    attention_mask: Tensor  # [B, L]


class Runner:
    """`context` is the most tokens that the model reads. One that `is_large` saves memory, and is slower."""

    def __init__(
        self,
        model: Any,
        tokenizer: PromptTokenizer,
        adapters: Adapters | None,
        settings: dict[str, Any],
        trainable: bool,
        half_weights: bool,
    ) -> None:
        self.model, self.tokenizer, self.adapters, self.trainable = model, tokenizer, adapters, trainable
        self.encoder_decoder = tokenizer.encoder_decoder
        self.training = False
        self.is_large = sum(weight.nbytes for weight in model.parameters()) > MAX_WEIGHT_BYTES
        self.context = _smallest_limit(model.config, CONTEXT_FIELDS)
        # A packed mask replaces a model's sliding window, which is harmless only in rows that fit inside it.
        self._max_row_length = _smallest_limit(model.config, CONTEXT_FIELDS + WINDOW_FIELDS)
        self._settings, self._half_weights = settings, half_weights
        self._device = model.device
        self._proven: dict[str, bool] = {}
        self._llama: tuple[object, Llama] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # oneDNN's weights cannot be copied or pickled, and are built again when they are needed.
        return {**vars(self), "_llama": None}

    def train(self, mode: bool) -> None:
        """Only what learns gets dropout: the adapters, or a model that is trainable."""
        self.training = mode and (self.trainable or self.adapters is not None)
        self.model.train(mode and self.trainable)
        if self.adapters:
            self.adapters.train(mode)

    # From examples to the loss

    def loss(self, prefix: Tokens | None, items: Groups, plain: bool = False) -> tuple[Tensor, Tensor]:
        """Each item's examples in; its summed loss and its number of targets out."""
        by_media: dict[int, list[tuple[int, Example]]] = {}
        for item, examples in enumerate(items):
            first_media = next((id_ for id_ in examples[0].ids if id_ < 0), item)
            by_media.setdefault(first_media, []).extend((item, example) for example in examples)
        groups = [[example for _, example in group] for group in by_media.values()]
        with self._kernels(), self._checkpointing():
            losses = None if plain else self._fast_loss(prefix, groups)
            if losses is None:
                losses = plain_loss(self.model, partial(self.embed, prefix), groups)
        owners = upload([item for item, _ in chain(*by_media.values())], losses.device)
        counts = [sum(sum(example.loss_mask) for example in examples) for examples in items]
        return losses.new_zeros(len(items)).index_add(0, owners, losses), upload(counts, losses.device)

    def _fast_loss(self, prefix: Tokens | None, groups: Groups) -> Tensor | None:
        """The loss by the fastest way that has proved exact on this model, if one has and the rows fit."""
        embed, width = partial(self.embed, prefix), self.model.get_input_embeddings().embedding_dim
        if self.encoder_decoder:
            exact = self._proves(
                "shared encoder", probes.loss_is_exact, partial(shared_encoder_loss, self.model)
            )
            return shared_encoder_loss(self.model, embed, groups) if exact else None
        llama = self._own_forward()
        if llama and self._proves("llama loss", probes.packing_is_exact, partial(llama_loss, llama)):
            rows = pack(groups, width, self._max_row_length, free_padding=True)
            return llama_loss(llama, embed, rows) if rows else None
        if self._proves("packed loss", probes.packing_is_exact, partial(packed_loss, self.model)):
            rows = pack(groups, width, self._max_row_length)
            return packed_loss(self.model, embed, rows) if rows else None
        return None

    def embed(self, prefix: Tokens | None, ids: Tensor) -> Tensor:
        """Ids of any shape in, their embeddings out. Ids below zero are tokens of the prefix."""
        words = self.model.get_input_embeddings()(ids.clamp(min=0))
        if scale := self._settings.get("input_scale"):
            words = words * scale
        if prefix is None:
            return words
        tokens = prefix.values.flatten(0, 1)
        if not len(tokens):
            return words
        return torch.where(ids[..., None] < 0, tokens[(~ids).clamp(min=0)].to(words.dtype), words)

    # From prompts to replies

    @torch.no_grad()
    def write(
        self,
        prefix: Tokens | None,
        prompts: Sequence[list[int]],
        beams: int,
        max_new_tokens: int,
        length_penalty: float,
        **options: Any,
    ) -> list[list[int]]:
        """The ids of the best reply to each prompt."""
        request = prefix, prompts, beams, max_new_tokens, length_penalty
        # Our search rounds differently in bfloat16, so a model stored without it keeps transformers' own.
        own_search = not (options or self._settings.get("stock_search"))
        if own_search and (found := self._search(*request)) is not None:
            return [finished[0].ids for finished in found]
        return [rows[0] for rows in self._generate(*request, 1, **options)]

    def finished_beams(
        self, prefix: Tokens | None, prompts: Sequence[list[int]], beams: int, limit: int, penalty: float
    ) -> list[list[Beam]]:
        """All that each prompt's search finished, best first."""
        found = self._search(prefix, prompts, beams, limit, penalty)
        if found is None:
            found = []
            replies = self._generate(prefix, prompts, beams, limit, penalty, beams)
            for ids, rows in zip(prompts, replies, strict=True):
                losses, _ = self.loss(prefix, [[Example.of(ids, row)] for row in rows])
                found.append(list(map(Beam, rows, (-losses).tolist(), strict=True)))
        return found

    def _search(
        self, prefix: Tokens | None, prompts: Sequence[list[int]], beams: int, limit: int, penalty: float
    ) -> list[list[Beam]] | None:
        """Each prompt's finished beams by our own search, if that has proved exact and the rows fit."""
        _check_search(beams, limit, penalty)
        capacity = max(map(len, prompts), default=0) + beams * limit
        with self._kernels():
            new_decoder = self._decoder_factory()
        if new_decoder is None or capacity > self._max_row_length:
            return None
        embed, stops = partial(self.embed, prefix), self.tokenizer.stops
        size = DECODING_BATCH_TOKENS // capacity + 1
        found = []
        with self._kernels(), self._without_dropout():
            for batch in batched(prompts, size, strict=False):
                decoder = new_decoder(len(batch), capacity)
                found += beam_search(decoder, embed, batch, stops, beams, limit, penalty, self.model.device)
        return found

    def _decoder_factory(self) -> Callable[[int, int], Decoder] | None:
        """What makes the fastest proven decoder, from a number of rows and their greatest length."""
        if self.encoder_decoder:
            return None
        if llama := self._own_forward():
            probe = partial(probes.decoder_is_exact, half_weights=llama.half_weights)
            if self._proves("llama decoder", probe, partial(LlamaDecoder, llama)):
                return partial(LlamaDecoder, llama)

        def general(_rows: int, _capacity: int) -> Decoder:
            return TransformersDecoder(self.model)

        return general if self._proves("decoder", probes.decoder_is_exact, general) else None

    def _generate(
        self,
        prefix: Tokens | None,
        prompts: Sequence[list[int]],
        beams: int,
        limit: int,
        penalty: float,
        count: int,
        **options: Any,
    ) -> list[list[list[int]]]:
        """Each prompt's `count` best replies by transformers' `generate`."""
        _check_search(beams, limit, penalty)
        if beams > 1:
            options |= {"num_beams": beams, "length_penalty": penalty, "num_return_sequences": count}
        # A model that fails the probe may read left padding, so it gets prompts of one length at a time.
        with self._kernels():
            may_pad = len(set(map(len, prompts))) > 1 and (self.encoder_decoder or self._decoder_factory())
        batches: dict[int, list[int]] = {}
        for item, prompt in enumerate(prompts):
            batches.setdefault(0 if may_pad else len(prompt), []).append(item)
        replies: list[list[list[int]]] = [[] for _ in prompts]
        for items in batches.values():
            with self._kernels(), self._without_dropout():
                inputs = self.prompt_inputs(prefix, [prompts[item] for item in items])
                ids = self.model.generate(**inputs, max_new_tokens=limit, **options)
            ids = ids[:, 1:] if self.encoder_decoder else ids  # Less the decoder's start token.
            for item, rows in zip(items, ids.unflatten(0, (len(items), -1)).tolist(), strict=True):
                for row in rows:
                    end = next((at for at, id_ in enumerate(row) if id_ in self.tokenizer.stops), len(row))
                    replies[item].append(row[: end + 1])
        return replies

    def prompt_inputs(self, prefix: Tokens | None, prompts: Sequence[list[int]]) -> PromptInputs:
        device, left = self.model.device, not self.encoder_decoder
        embeddings = self.embed(prefix, pad(prompts, device, left=left))
        return PromptInputs(inputs_embeds=embeddings, attention_mask=padding_mask(prompts, device, left=left))

    # Fast paths

    def _own_forward(self) -> Llama | None:
        """Our forward pass, where it suits. It copies weights, so it is built anew if they have changed."""
        if self.trainable or not Llama.suits(self.model, self.adapters):
            self._llama = None
            return None
        state = [
            weight_state(weight) for name, weight in self.model.named_parameters() if "lora_" not in name
        ]
        if self._llama is None or self._llama[0] != state:
            with torch.inference_mode(False):
                self._llama = state, Llama(self.model, self.adapters, self._half_weights)
        return self._llama[1]

    def _proves(self, path: str, probe: Callable[..., bool], fast: Any) -> bool:
        """Whether a fast path equals the plain one on this model. Each is tried once."""
        if path not in self._proven:
            with self._without_dropout():
                self._proven[path] = probe(fast, self.model, self.tokenizer, self.embed)
            if not self._proven[path] and path in ("packed loss", "shared encoder"):
                name = self._settings["name"]
                note(f"{name} cannot share a prefix between captions, so it runs the slower way.")
        return self._proven[path]

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        was_training = self.training
        try:
            if was_training:
                self.train(False)
            yield
        finally:
            if was_training:
                self.train(True)

    def _checkpointing(self) -> ExitStack:
        """A large model keeps each layer's input alone, and runs the layer again for its gradient.

        transformers' own switch works only in training mode, which would also turn the model's dropout on.
        """
        from transformers import GradientCheckpointingLayer

        def kernels() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
            return attention_for_any_shape(), attention_for_any_shape()

        undo = ExitStack()
        for layer in self.model.modules() if self.is_large and torch.is_grad_enabled() else ():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=kernels)
                undo.callback(delattr, layer, "forward")
        return undo

    @contextmanager
    def _kernels(self) -> Iterator[None]:
        """The precision and the attention for the device where the model now is."""
        if self.model.device != self._device:
            self._device, self._proven = self.model.device, {}
            choose_language_attention(self.model)
        # Frozen weights already have their dtype; a caller's autocast would cast them again at each step.
        precision = nullcontext() if self.trainable else torch.autocast(self._device.type, enabled=False)
        with precision, attention_for_any_shape():
            yield


def _check_search(beams: int, max_new_tokens: int, length_penalty: float) -> None:
    if beams < 1 or max_new_tokens < 1:
        raise ModalignError(f"beams and max_new_tokens must be at least 1, not {beams} and {max_new_tokens}.")
    if not abs(length_penalty) <= MAX_LENGTH_PENALTY:
        raise ModalignError(
            f"length_penalty must be between -{MAX_LENGTH_PENALTY} and {MAX_LENGTH_PENALTY}, "
            f"not {length_penalty}."
        )


def _smallest_limit(config: Any, fields: Sequence[str]) -> float:
    limits = [getattr(config.get_text_config(), field, None) for field in fields]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=math.inf)
