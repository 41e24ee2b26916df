"""What `modalign.load` returns: a network with its towers, fed from raw files."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from modalign.datasets import as_media, modality_of
from modalign.datasets.conversations import Attachment, Turn, read_messages
from modalign.datasets.modality import detect_modality
from modalign.encoders import Encoder, Tokens
from modalign.encoders.batching import as_list, chunks_within, length_buckets, restore_order
from modalign.encoders.loading import build_encoder
from modalign.errors import ModalignError
from modalign.features.conversations import number_media
from modalign.hardware import compute_dtype
from modalign.models.connector import Connector, Encoded
from modalign.models.embedder import Embedder
from modalign.models.spec import LANGUAGE_TOWER, LanguageSpec, ModelSpec
from modalign.models.weights import load_tower
from modalign.models.writer import Writer, as_turns
from modalign.progress import progress

if TYPE_CHECKING:
    from modalign.language import LanguageModel, PromptInputs

FUSION_BATCH_ELEMENTS = 2**22


class Model:
    """A `RetrievalModel` or a `TextModel`. Each of its towers loads on first use."""

    network: Connector

    def __init__(self, spec: ModelSpec, network: Connector, device: torch.device, precision: str) -> None:
        self.spec = spec
        self.device = device
        self.precision = precision
        self.dtype = compute_dtype(precision, device)
        self.network = network.to(device).eval()
        self.folder: Path | None = None

    def __repr__(self) -> str:
        encoders = ", ".join(f"{modality}={spec.name!r}" for modality, spec in self.spec.encoders.items())
        return f"Model({self.spec.fusion!r}, {encoders})"

    @property
    def towers(self) -> Any:
        return self.network.towers

    def encoder(self, modality: str) -> Encoder:
        if modality not in self.spec.encoders:
            raise ModalignError(f"This model encodes {' and '.join(self.spec.encoders)}, but not {modality}.")
        spec = self.spec.encoders[modality]
        return self._tower(modality, lambda: build_encoder(spec, modality, self.precision, self.device))

    def load_towers(self) -> None:
        """Load now what would load on first use."""
        for modality in self.spec.encoders:
            self.encoder(modality)

    def _tower(self, name: str, build: Callable[[], nn.Module]) -> Any:
        if name not in self.towers:
            tower = build()
            if self.folder:
                load_tower(tower, self.folder, name)
            self.towers[name] = tower.eval()
        return self.towers[name]

    @torch.no_grad()
    def tokens(self, **media: Any) -> Tokens:
        """The fused tokens [n, K, output_dim]. A caption model's have its language model's scale."""
        rows = self.map_inputs(media, lambda encoded: self.network.output_tokens(encoded).rows())
        return Tokens.pad(rows) if rows else Tokens.unmasked(torch.empty(0, 0, self.spec.output_dim))

    def map_inputs[Row](
        self,
        inputs: Mapping[str, Any],
        run: Callable[[dict[str, Encoded]], Sequence[Row]],
        stand_in: Encoder | None = None,
    ) -> list[Row]:
        """Encode raw inputs, by modality, and `run` on batches of like length. Returns its rows in order.

        For inputs of one modality, `stand_in` gives the tokens that the model's own encoder would.
        """
        raws = {modality: as_list(given, modality) for modality, given in inputs.items()}
        counts = {modality: len(given) for modality, given in raws.items()}
        if len(set(counts.values())) != 1 or ("text" in raws and len(raws) > 1):
            raise ModalignError(f"Give either texts, or equally many of each modality, not {counts}.")
        encoders = {modality: stand_in or self.encoder(modality) for modality in raws}
        streams = [chain.from_iterable(encoders[modality].stream(given)) for modality, given in raws.items()]
        results: list[Row] = []
        with progress(f"Encoding {' and '.join(raws)}", max(counts.values())) as advance:
            for items in chunks_within(zip(*streams, strict=True), FUSION_BATCH_ELEMENTS, _elements):
                batches = []
                for members in length_buckets(list(map(_elements, items)), FUSION_BATCH_ELEMENTS):
                    encoded = {
                        modality: Encoded.of(
                            Tokens.pad([items[row][column] for row in members], encoder.layout)
                        )
                        for column, (modality, encoder) in enumerate(encoders.items())
                    }
                    batches.append((members, run(encoded)))
                results += restore_order(batches)
                advance(len(items))
        return results

    def map_files[Row](
        self, files: Any, run: Callable[..., Sequence[Row]], modality: str | None = None
    ) -> list[Row]:
        """Call `run(image=[...])`, `run(audio=[...])` on a mixed list of files. Returns its rows in order."""
        default = modality or self.spec.media[0]
        raws = as_list(files, default)
        places: dict[str, list[int]] = {}
        for place, raw in enumerate(raws):
            if modality or len(self.spec.media) == 1:
                kind = modality or (isinstance(raw, str | Path) and modality_of(raw)) or default
            else:
                kind = detect_modality(as_media(raw))
            places.setdefault(kind, []).append(place)
        return restore_order(
            (group, run(**{kind: [raws[place] for place in group]})) for kind, group in places.items()
        )

    def save(self, folder: str | Path) -> Path:
        """Write the model as it now is to a new or empty folder, which `modalign.load` opens."""
        from modalign.models.folder import save_copy

        return save_copy(self, Path(folder).expanduser())

    @staticmethod
    def similarity(first: Any, second: Any) -> Tensor:
        """Cosines [n, m] of embeddings [n, E] and [m, E]."""
        rows, columns = (torch.atleast_2d(torch.as_tensor(side)).float() for side in (first, second))
        return nn.functional.normalize(rows, dim=-1) @ nn.functional.normalize(columns, dim=-1).T

    def __getattr__(self, name: str) -> Any:
        """A method of the other kind of model says what this one is for."""
        for kind in (RetrievalModel, TextModel):
            if hasattr(kind, name) and not isinstance(self, kind):
                raise WrongKindOfModel(kind.when_missing)
        return super().__getattribute__(name)


class WrongKindOfModel(ModalignError, AttributeError):
    pass


class RetrievalModel(Model):
    """`training_queries`, by modality set, are embedded training inputs for the hubness correction."""

    network: Embedder
    when_missing = "This model captions, and gives no embeddings. Train one for retrieval."

    def __init__(self, spec: ModelSpec, device: torch.device, precision: str = "auto", dropout: float = 0.0):
        super().__init__(spec, Embedder(spec, dropout), device, precision)
        self.training_queries: dict[str, Tensor] = {}

    def encode_text(self, texts: Any) -> Tensor:
        """Strings -> float32 [n, E], unit length."""
        return self.encode(text=texts)

    def encode_image(self, images: Any) -> Tensor:
        """Paths, bytes, PIL images, arrays or tensors -> float32 [n, E], unit length."""
        return self.encode(image=images)

    def encode_audio(self, sounds: Any) -> Tensor:
        """Paths, bytes or `(samples, rate)` pairs -> float32 [n, E], unit length."""
        return self.encode(audio=sounds)

    def encode(self, **inputs: Any) -> Tensor:
        """Inputs by modality -> [n, E] on the CPU. Media given together are fused, item by item."""
        return self.embed(inputs)[0]

    @torch.no_grad()
    def embed(
        self, inputs: Mapping[str, Any], with_tokens: bool = False, stand_in: Encoder | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Embeddings [n, E] and, if asked, each input's tokens for the re-ranker."""
        reranker = self.network.reranker if with_tokens else None

        def run(encoded: dict[str, Encoded]) -> list[tuple[Tensor, Any]]:
            tokens = reranker.project(encoded).to("cpu").rows() if reranker else []
            return list(zip_longest(self.network.embed(encoded).cpu(), tokens))

        rows = self.map_inputs(inputs, run, stand_in)
        vectors = (
            torch.stack([vector for vector, _ in rows]) if rows else torch.empty(0, self.spec.embedding_dim)
        )
        return vectors, [tokens for _, tokens in rows if reranker]

    def classify(
        self,
        files: Any,
        labels: Sequence[str],
        template: str = "{}",
        modality: str | None = None,
        *,
        scores: bool = False,
    ) -> list[Any]:
        """For each file, the label whose text lies nearest. `template` may be "a photo of a {}".

        With `scores`, each file gets a dict from every label to its cosine instead, best first.
        """
        labels = as_list(labels)
        if not labels or "{}" not in template:
            raise ModalignError("Give at least one label, and a template with {} where the label goes.")
        texts = self.encode_text([template.replace("{}", str(label)) for label in labels])
        rows = self.map_files(
            files, lambda **media: self.similarity(self.encode(**media), texts).tolist(), modality
        )
        ranked = [sorted(zip(labels, row, strict=True), key=lambda pair: -pair[1]) for row in rows]
        return [dict(pairs) if scores else pairs[0][0] for pairs in ranked]


class TextModel(Model):
    network: Writer
    when_missing = "This model retrieves, and writes no text. Train one with the objective caption or answer."

    def __init__(self, spec: ModelSpec, device: torch.device, precision: str = "auto", dropout: float = 0.0):
        super().__init__(spec, Writer(spec, dropout), device, precision)

    @property
    def language(self) -> LanguageSpec:
        assert self.spec.language is not None
        return self.spec.language

    @property
    def language_model(self) -> LanguageModel:
        from modalign.language import load_language_model

        def build() -> nn.Module:
            return load_language_model(
                "", dtype=self.dtype, settings=self.language.settings, half_weights=self.precision == "auto"
            ).to(self.device)

        return self._tower(LANGUAGE_TOWER, build)

    def load_towers(self) -> None:
        super().load_towers()
        _ = self.language_model

    def caption(
        self,
        files: Any = None,
        *,
        prompt: str | None = None,
        beams: int | None = None,
        max_new_tokens: int | None = None,
        **media: Any,
    ) -> list[str]:
        """A caption for each file or, given `image=` and `audio=` lists, for each pair of them.

        `prompt`, `beams` and `max_new_tokens` default to the model's own.
        """
        if (files is None) == (not media):
            raise ModalignError("Give either files, or media by modality, such as image=[...], audio=[...].")
        length = self.language.max_new_tokens if max_new_tokens is None else max_new_tokens

        def run(**inputs: Any) -> list[str]:
            text = self.network.prompt_for(inputs) if prompt is None else prompt
            self.language_model.check_prompt(list(inputs), text, self.spec.num_tokens or 1, length)
            return self.map_inputs(inputs, lambda encoded: self.write(encoded, text, beams, length))

        return run(**media) if media else self.map_files(files, run)

    @torch.no_grad()
    def write(
        self, media: Mapping[str, Encoded], prompt: str | None, beams: int | None, max_new_tokens: int
    ) -> list[str]:
        """A line of text for each item of an encoded batch."""
        beams = self.language.beams if beams is None else beams
        return self.language_model.generate(
            self.network.output_tokens(media),
            list(media),
            prompt,
            beams,
            max_new_tokens,
            self.language.length_penalty,
        )

    def ask(self, question: str, *, files: Any = (), **inputs: Any) -> str:
        """The answer to a question about `image=`, `audio=` or `files`, each one input or several.

        Other keywords are those of `chat`.
        """
        if not isinstance(question, str):
            raise ModalignError(f"The question must be a string, not {type(question).__name__}.")
        attachments = self.map_files(
            files,
            lambda **group: [Attachment(name, as_media(raw)) for name, raws in group.items() for raw in raws],
        )
        for modality in [name for name in inputs if name in ("image", "audio", *self.spec.media)]:
            attachments += [
                Attachment(modality, as_media(raw))
                for raw in as_list(_or_none(inputs.pop(modality)), modality)
            ]
        return self._reply([(Turn("user", (*attachments, question)),)], **inputs)[0]

    def chat(self, messages: Any, **options: Any) -> Any:
        """The assistant's next turn after `messages`, in transformers' form; or a list, for a list of chats.

        `beams` and `max_new_tokens` default to the model's own. Other keywords go to transformers'
        `generate`, such as `do_sample`, `temperature` and `streamer`.
        """
        several = (
            isinstance(messages, list) and bool(messages) and all(isinstance(chat, list) for chat in messages)
        )
        replies = self._reply(
            [read_messages(chat) for chat in (messages if several else [messages])], **options
        )
        return replies if several else replies[0]

    @torch.no_grad()
    def _reply(
        self,
        chats: Sequence[Sequence[Turn]],
        beams: int | None = None,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> list[str]:
        options = self.language_model.check_options(options)
        attachments, conversations = number_media(chats)
        batches = []
        for modality in {part.modality: None for part in attachments}:
            places = [place for place, part in enumerate(attachments) if part.modality == modality]
            prefix = self.tokens(**{modality: [attachments[place].media for place in places]})
            batches.append((places, prefix.rows()))
        one_path = options.get("do_sample") or options.get("streamer") is not None
        return self.language_model.reply(
            Tokens.pad(restore_order(batches)) if batches else None,
            as_turns(conversations),
            options.pop("num_beams", (1 if one_path else self.language.beams) if beams is None else beams),
            self.language.max_new_tokens if max_new_tokens is None else max_new_tokens,
            options.pop("length_penalty", self.language.length_penalty),
            **options,
        )

    @torch.no_grad()
    def prompt_inputs(self, prompt: str | None = None, **media: Any) -> PromptInputs:
        """`inputs_embeds` and `attention_mask`, for the `generate` of your own copy of the model."""
        text = self.network.prompt_for(media) if prompt is None else prompt
        return self.language_model.embed_prompt(self.tokens(**media), list(media), text)


def build_model(spec: ModelSpec, device: torch.device, precision: str = "auto", dropout: float = 0.0) -> Any:
    """A model with new weights."""
    return (TextModel if spec.language else RetrievalModel)(spec, device, precision, dropout)


def _or_none(given: Any) -> Any:
    return [] if given is None else given


def _elements(item: tuple[Tensor, ...]) -> int:
    return sum(tokens.numel() for tokens in item)
