"""What `modalign.load` returns."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from modalign.datasets import as_media, modality_of
from modalign.datasets.modality import detect_modality
from modalign.encoders import Encoder, Tokens, load_encoder
from modalign.encoders.batching import as_list, length_buckets
from modalign.errors import ModalignError
from modalign.hardware import compute_dtype
from modalign.models.heads import Encoded
from modalign.models.network import CaptionAlignment, RetrievalAlignment, build_alignment
from modalign.models.rerankers import build_reranker
from modalign.models.spec import ModelSpec
from modalign.models.weights import load_own_state, own_state, read_tensors
from modalign.progress import progress

if TYPE_CHECKING:
    from modalign.language import LanguageModel, PromptInputs

LANGUAGE_TOWER = "language"
FUSION_BATCH_ELEMENTS = 2**22


def tower_file(folder: Path, tower: str) -> Path:
    return folder / f"model-{tower}.safetensors"


class Model:
    """Encoders, the alignment between them and, for captions, a language model.

    Each tower loads on first use. `training_queries` are embeddings of training texts and media,
    by view, for the hubness correction.
    """

    def __init__(self, spec: ModelSpec, device: torch.device, precision: str = "auto", dropout: float = 0.0):
        self.spec = spec
        self.device = device
        self.precision = precision
        self.dtype = compute_dtype(precision, device)
        self.alignment = build_alignment(spec, dropout).to(device).eval()
        self.reranker = build_reranker(spec)
        if self.reranker:
            self.reranker.to(device).eval()
        self.training_queries: dict[str, Tensor] = {}
        self.towers: dict[str, Any] = {}
        self.folder: Path | None = None

    def __repr__(self) -> str:
        encoders = ", ".join(f"{modality}={spec.name!r}" for modality, spec in self.spec.encoders.items())
        return f"Model({self.spec.fusion!r}, {encoders})"

    def encoder(self, modality: str) -> Encoder:
        if modality not in self.spec.encoders:
            raise ModalignError(f"This model encodes {' and '.join(self.spec.encoders)}, but not {modality}.")
        if modality not in self.towers:
            spec = self.spec.encoders[modality]
            encoder = load_encoder(
                spec.name,
                modality,
                precision=self.precision,
                device=self.device,
                revision=spec.revision,
                **spec.options,
            )
            if encoder.width != spec.width:
                raise ModalignError(
                    f"{spec.name} is {encoder.width} wide, but this model needs {spec.width}."
                )
            self._adopt(modality, encoder)
        return self.towers[modality]

    @property
    def language_model(self) -> "LanguageModel":
        from modalign.language import load_language_model

        if self.spec.language is None:
            raise ModalignError(
                "This model retrieves, and cannot caption. Train one with --objective caption."
            )
        if LANGUAGE_TOWER not in self.towers:
            tower = load_language_model("", dtype=self.dtype, settings=self.spec.language.settings)
            self._adopt(LANGUAGE_TOWER, tower.to(self.device))
        return self.towers[LANGUAGE_TOWER]

    def load_towers(self) -> dict[str, Any]:
        """Load now what would load on first use."""
        towers: dict[str, Any] = {modality: self.encoder(modality) for modality in self.spec.encoders}
        return {**towers, LANGUAGE_TOWER: self.language_model} if self.spec.language else towers

    def _adopt(self, name: str, tower: nn.Module) -> None:
        if self.folder and own_state(tower):
            file = tower_file(self.folder, name)
            load_own_state(tower, read_tensors(file), file)
        self.towers[name] = tower.eval()

    @property
    def retrieval(self) -> RetrievalAlignment:
        if not isinstance(self.alignment, RetrievalAlignment):
            raise ModalignError("This model captions, and gives no embeddings. Train one for retrieval.")
        return self.alignment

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
    def embed(self, inputs: Mapping[str, Any], with_tokens: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Embeddings [n, E] and, if asked, each input's tokens for the re-ranker."""
        alignment = self.retrieval
        vectors: dict[int, Tensor] = {}
        tokens: dict[int, Tensor] = {}
        for places, batch in self.batches(inputs):
            embedded = alignment.embed_text(batch["text"].summary) if "text" in batch else alignment(batch)
            vectors.update(zip(places, embedded.cpu(), strict=True))
            if with_tokens and self.reranker:
                projected = self.reranker.project({name: encoded.tokens for name, encoded in batch.items()})
                tokens.update(zip(places, projected.to("cpu").rows(), strict=True))
        stacked = torch.stack(_in_order(vectors)) if vectors else torch.empty(0, self.spec.embedding_dim)
        return stacked, _in_order(tokens)

    def batches(self, inputs: Mapping[str, Any]) -> Iterator[tuple[list[int], dict[str, Encoded]]]:
        """Run the encoders. Yields batches of like length, each with its places among the inputs."""
        raws = {modality: as_list(given, modality) for modality, given in inputs.items()}
        counts = {modality: len(given) for modality, given in raws.items()}
        if len(set(counts.values())) != 1 or ("text" in raws and len(raws) > 1):
            raise ModalignError(f"Give either texts, or equally many of each medium, not {counts}.")
        streams = [
            chain.from_iterable(self.encoder(modality).stream(given)) for modality, given in raws.items()
        ]
        total = max(counts.values())
        items = zip(*streams, strict=True)
        start = 0
        with progress(f"Encoding {' and '.join(raws)}", total) as advance:
            while chunk := _take_items(items):
                sizes = [max(item, key=len).numel() for item in chunk]
                for members in length_buckets(sizes, FUSION_BATCH_ELEMENTS):
                    columns = zip(raws, zip(*(chunk[member] for member in members), strict=True), strict=True)
                    batch = {
                        name: Encoded.of(name, Tokens.pad(rows).to(self.device)) for name, rows in columns
                    }
                    yield [start + member for member in members], batch
                start += len(chunk)
                advance(len(chunk))

    @staticmethod
    def similarity(first: Any, second: Any) -> Tensor:
        """Cosines [n, m] of embeddings [n, E] and [m, E]."""
        rows, columns = (torch.atleast_2d(torch.as_tensor(side)).float() for side in (first, second))
        return nn.functional.normalize(rows, dim=-1) @ nn.functional.normalize(columns, dim=-1).T

    def classify(
        self, files: Any, labels: Sequence[str], template: str = "{}", modality: str | None = None
    ) -> list[str]:
        """For each file, the label whose text lies nearest. `template` may be "a photo of a {}"."""
        labels = as_list(labels)
        if not labels or "{}" not in template:
            raise ModalignError("Give at least one label, and a template with {} where the label goes.")
        texts = self.encode_text([template.replace("{}", str(label)) for label in labels])
        chosen: dict[int, str] = {}
        for places, inputs in self._by_modality(files, modality):
            best = self.similarity(self.encode(**inputs), texts).argmax(1).tolist()
            chosen.update(zip(places, (labels[index] for index in best), strict=True))
        return _in_order(chosen)

    @torch.no_grad()
    def caption(
        self,
        files: Any = None,
        *,
        prompt: str | None = None,
        beams: int = 1,
        max_new_tokens: int | None = None,
        **media: Any,
    ) -> list[str]:
        """A caption for each file or, given `image=` and `audio=` lists, for each pair of them."""
        language_model = self.language_model
        assert self.spec.language is not None
        max_new_tokens = self.spec.language.max_new_tokens if max_new_tokens is None else max_new_tokens
        if (files is None) == (not media):
            raise ModalignError("Give either files, or media by modality, such as image=[...], audio=[...].")
        groups = [(None, media)] if media else self._by_modality(files, None)
        captions: dict[int, str] = {}
        for group_places, inputs in groups:
            text = self.prompt_for(list(inputs)) if prompt is None else prompt
            language_model.check_prompt(list(inputs), text, self.spec.num_tokens or 1, max_new_tokens)
            for places, batch in self.batches(inputs):
                lines = language_model.generate(
                    self.alignment(batch), list(inputs), text, beams, max_new_tokens
                )
                outer = [group_places[place] for place in places] if group_places else places
                captions.update(zip(outer, lines, strict=True))
        return _in_order(captions)

    @torch.no_grad()
    def tokens(self, **media: Any) -> Tokens:
        """The fused tokens [n, K, output_dim]. A caption model's have its language model's scale."""
        fuse = self.alignment if isinstance(self.alignment, CaptionAlignment) else self.alignment.fuse
        rows: dict[int, Tensor] = {}
        for places, batch in self.batches(media):
            rows.update(zip(places, fuse(batch).rows(), strict=True))
        return (
            Tokens.pad(_in_order(rows)) if rows else Tokens.unmasked(torch.empty(0, 0, self.spec.output_dim))
        )

    @torch.no_grad()
    def prompt_inputs(self, prompt: str | None = None, **media: Any) -> "PromptInputs":
        """`inputs_embeds` and `attention_mask`, for the `generate` of your own copy of the model."""
        text = self.prompt_for(list(media)) if prompt is None else prompt
        return self.language_model.embed_prompt(self.tokens(**media), list(media), text)

    def prompt_for(self, modalities: Sequence[str]) -> str | None:
        """The training prompt, less the placeholders of media that are absent."""
        prompt = self.spec.language.prompt if self.spec.language else None
        for absent in set(self.spec.media) - set(modalities):
            prompt = prompt and prompt.replace(f"<{absent}>", "")
        return prompt

    def _by_modality(self, files: Any, modality: str | None) -> list[tuple[list[int], dict[str, list[Any]]]]:
        """Sort a mixed list of pictures and sounds, remembering each one's place."""
        default = modality or self.spec.media[0]
        raws = as_list(files, default)
        places: dict[str, list[int]] = {}
        for place, raw in enumerate(raws):
            if modality or len(self.spec.media) == 1:
                kind = modality or (isinstance(raw, str | Path) and modality_of(raw)) or default
            else:
                kind = detect_modality(as_media(raw))
            places.setdefault(kind, []).append(place)
        return [(group, {name: [raws[place] for place in group]}) for name, group in places.items()]


def _take_items(items: Iterator[tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
    """The next items' tokens, up to about one batch's worth."""
    chunk, elements = [], 0
    for item in items:
        chunk.append(item)
        elements += sum(tokens.numel() for tokens in item)
        if elements >= FUSION_BATCH_ELEMENTS:
            break
    return chunk


def _in_order(by_place: dict[int, Any]) -> list[Any]:
    return [by_place[place] for place in range(len(by_place))]
