"""One split of the data as cached features, and batches of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from modalign.datasets import Item
from modalign.encoders import Encoder, Tokens
from modalign.features.cache import Features, cached_features, temporary_features
from modalign.features.store import features_root
from modalign.fusion import Fusion
from modalign.fusion.layout import summarise
from modalign.models.heads import Encoded
from modalign.models.model import Model
from modalign.models.spec import JOINT_VIEW

CPU_CHUNK_TOKENS = 2**14  # Keeps each buffer small enough for the allocator to reuse.
GPU_CHUNK_TOKENS = 2**18
Batch = dict[str, Encoded]


@dataclass(frozen=True)
class Corpus:
    """`texts` holds each distinct caption once, and `links` [L, 2] pairs items with their texts.

    `entries[modality][item]` is the item's place in `features[modality]`, or -1 if it has none.
    """

    items: Sequence[Item]
    texts: list[str]
    links: Tensor
    entries: dict[str, Tensor]
    features: dict[str, Features]
    summaries: dict[str, Features] = field(default_factory=dict)

    @classmethod
    def encode(cls, items: Sequence[Item], encoders: Mapping[str, Encoder], shared: bool = False) -> "Corpus":
        # Texts in order of length are encoded, and later batched, with little padding.
        texts = sorted(dict.fromkeys(caption for item in items for caption in item.captions), key=len)
        place = {text: index for index, text in enumerate(texts)}
        links = [
            (row, place[text]) for row, item in enumerate(items) for text in dict.fromkeys(item.captions)
        ]
        entries, features = {}, {}
        for modality, encoder in encoders.items():
            if modality == "text":
                features[modality] = cached_features(encoder, texts, shared)
            elif media := [item.media[modality] for item in items if modality in item.media]:
                present = torch.tensor([modality in item.media for item in items])
                entries[modality] = torch.where(present, present.cumsum(0) - 1, -1)
                features[modality] = cached_features(encoder, media, shared)
        return cls(items, texts, torch.tensor(links), entries, features)

    def __len__(self) -> int:
        return len(self.items)

    def has(self, view: str) -> Tensor:
        """[items]: which items have the medium. All have the joint view."""
        if view in self.entries:
            return self.entries[view] >= 0
        return torch.full((len(self),), view == JOINT_VIEW)

    def members(self, view: str) -> Tensor:
        """The items that have the view or, for "text", the texts."""
        return torch.arange(len(self.texts)) if view == "text" else self.has(view).nonzero()[:, 0]

    def sample(self, view: str, count: int) -> Tensor:
        """At most `count` of those, evenly spaced."""
        members = self.members(view)
        return members[torch.linspace(0, len(members) - 1, min(count, len(members))).round().long()]

    def texts_of(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct texts of `items`, and the links between the two, by place in these lists."""
        place = torch.full((len(self),), -1)
        place[items] = torch.arange(len(items))
        rows = place[self.links[:, 0]]
        texts, columns = self.links[rows >= 0, 1].unique(return_inverse=True)
        return texts, torch.stack([rows[rows >= 0], columns], 1)

    def without_copies(self, view: str, items: Tensor, links: Tensor) -> tuple[Tensor, Tensor]:
        """Items that differ only in another medium are one item under `view`, with the captions of all.

        Returns which of `items` stand for themselves, and `links` moved over to those.
        """
        first: dict[object, int] = {}
        contents = (
            tuple(part for part in self.items[item].content_key if view in (JOINT_VIEW, part[0]))
            for item in items.tolist()
        )
        owners = torch.tensor([first.setdefault(content, place) for place, content in enumerate(contents)])
        distinct = owners == torch.arange(len(items))
        if not distinct.all():
            links = torch.stack([owners[links[:, 0]], links[:, 1]], 1).unique(dim=0)
        return distinct, links

    def chunks(self, modalities: Sequence[str], members: Tensor, device: torch.device) -> list[Tensor]:
        """Split places in `members`, which are items or texts, into runs of like length that fit a cache."""
        lengths = sum(self.features[name].lengths[self._entries(name, members)] for name in modalities)
        ordered = torch.as_tensor(lengths).sort(stable=True)
        budget = CPU_CHUNK_TOKENS if device.type == "cpu" else GPU_CHUNK_TOKENS
        sizes, size = [], 0
        for length in ordered.values.tolist():
            if size and (size + 1) * length > budget:
                sizes.append(size)
                size = 0
            size += 1
        return list(ordered.indices.split([*sizes, size])) if size else []

    def groups(self, items: Tensor, device: torch.device) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        """Chunks of places in `items`, each of items that have the same media, and those media."""
        present = torch.stack([entries[items] >= 0 for entries in self.entries.values()], 1)
        kinds = (present * 2 ** torch.arange(len(self.entries))).sum(1)
        for kind in kinds.unique().tolist():
            places = (kinds == kind).nonzero()[:, 0]
            modalities = tuple(name for bit, name in enumerate(self.entries) if kind >> bit & 1)
            for chunk in self.chunks(modalities, items[places], device):
                yield places[chunk], modalities

    def batch(self, model: Model, modalities: Sequence[str], members: Tensor) -> Batch:
        return {name: self._encoded(model, name, self._entries(name, members)) for name in modalities}

    def summaries_of(self, model: Model, modality: str, members: Tensor) -> Tensor:
        """[n, 2D], without touching the tokens if they were worked out before."""
        if modality in self.summaries:
            return self._stored_summaries(modality, self._entries(modality, members), model.device)
        chunks = self.chunks([modality], members, model.device)
        parts = [self.batch(model, [modality], members[chunk])[modality].summary for chunk in chunks]
        return torch.cat(parts)[torch.cat(chunks).argsort()]

    def _entries(self, modality: str, members: Tensor) -> Tensor:
        return members if modality == "text" else self.entries[modality][members]

    def _stored_summaries(self, modality: str, entries: Tensor, device: torch.device) -> Tensor:
        return self.summaries[modality].take(entries, device).values[:, 0].float()

    def _encoded(self, model: Model, modality: str, entries: Tensor) -> Encoded:
        stored = self.features[modality].take(entries, model.device)
        if modality in self.summaries:
            return Encoded(stored, self._stored_summaries(modality, entries, model.device))
        return Encoded.of(modality, model.encoder(modality).finish(_widened(stored)))

    def with_summaries(self, encoders: Mapping[str, Encoder], device: torch.device) -> "Corpus":
        """Work out frozen encoders' summaries once, instead of at every step."""
        summaries = {
            modality: self._derived(
                modality, lambda name, tokens: list(summarise(name, tokens)[:, None]), device
            )
            for modality in self.features
            if not encoders[modality].trainable
        }
        return replace(self, summaries=summaries)

    def condensed(self, model: Model, fusion: Fusion) -> "Corpus":
        """With a single frozen medium, apply once the pooling that `fusion` would do at every step."""
        (modality, *others) = model.spec.media
        if others or modality not in self.summaries:
            return self
        first = _widened(self.features[modality].take(torch.tensor([0]), model.device))
        if fusion.condense(modality, first) is first:
            return self
        pooled = self._derived(
            modality, lambda name, tokens: fusion.condense(name, tokens).rows(), model.device
        )
        return replace(self, features={**self.features, modality: pooled})

    def _derived(
        self, modality: str, derive: Callable[[str, Tokens], list[Tensor]], device: torch.device
    ) -> Features:
        chunks = self.chunks([modality], self.members(modality), device)
        rows = (derive(modality, _widened(self.features[modality].take(chunk, device))) for chunk in chunks)
        return (
            temporary_features(rows, features_root()).subset(torch.cat(chunks).argsort()).resident_on(device)
        )

    def resident_on(self, device: torch.device) -> "Corpus":
        return replace(
            self, features={name: part.resident_on(device) for name, part in self.features.items()}
        )


def _widened(stored: Tokens) -> Tokens:
    return Tokens(stored.values.float(), stored.mask) if stored.values.is_floating_point() else stored
