"""One split of the data as cached features, and the batches that a model is handed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from modalign import distributed
from modalign.datasets import Item
from modalign.encoders import Encoder, Layout, Tokens
from modalign.encoders.batching import length_buckets
from modalign.features.cache import Features, cached_features, temporary_features
from modalign.features.store import features_root
from modalign.hardware import upload

JOINT = "joint"  # All of an item's modalities, fused. Any other modality set is one modality's name.
CHUNK_TOKENS = {"cpu": 2**14, "cuda": 2**18}  # On a CPU, small enough for the allocator to reuse buffers.
CAPTIONED_PER_PASS = {"cpu": 16, "cuda": 128}


def modalities_of(modality_set: str, modalities: Sequence[str]) -> tuple[str, ...]:
    return tuple(modality for modality in modalities if modality_set in (JOINT, modality))


def summarise(tokens: Tokens) -> Tensor:
    """Float32 [B, 2D]: the class token and the mean or, with no class token, mean and deviation."""
    with torch.autocast(tokens.values.device.type, enabled=False):
        tokens = tokens.with_values(tokens.values.float())
        mean = tokens.mean()
        if tokens.layout.leading:
            return torch.cat([tokens.values[:, 0], mean], 1)
        variance = tokens.with_values((tokens.values - mean[:, None]).square()).mean()
        return torch.cat([mean, (variance + 1e-6).sqrt()], 1)


class Chunk(NamedTuple):
    """Inputs of like length that have the same modalities. `places` says where they stand in the batch.

    `summaries` has the modalities whose summaries were computed in advance.
    """

    places: Tensor
    features: dict[str, Tokens]
    summaries: dict[str, Tensor]


class PairBatch(NamedTuple):
    """A step of retrieval: this process's share of `item_count` items and of their `text_count` captions.

    `positives[modality_set]` is [P, 2]: the (item, text) pairs that match. `targets` are a teacher's
    embeddings of all those items and texts, if there is a teacher.
    """

    media: list[Chunk]
    texts: list[Chunk]
    item_count: int
    text_count: int
    positives: dict[str, Tensor]
    targets: tuple[Tensor, Tensor] | None = None


class CaptionBatch(NamedTuple):
    """One pass of a text objective. `weight` is 0 in a process that has no item of its own."""

    media: Chunk
    captions: list[tuple[str, ...]]
    weight: float = 1.0


def in_order(run: Callable[[Chunk], Tensor], chunks: Iterable[Chunk]) -> Tensor:
    """The rows that `run` gives for each chunk, in the order of the batch."""
    places, rows = zip(*((chunk.places, run(chunk)) for chunk in chunks), strict=True)
    return torch.cat(rows)[upload(torch.cat(places).argsort(), rows[0].device)]


@dataclass(frozen=True)
class FeatureDataset:
    """`texts` holds each distinct caption once, and `positives` [P, 2] pairs items with their texts.

    `entries[modality][item]` is the item's place in `features[modality]`, or -1 if it has none.
    """

    items: Sequence[Item]
    texts: list[str]
    positives: Tensor
    entries: dict[str, Tensor]
    features: dict[str, Features]
    layouts: dict[str, Layout]
    device: torch.device
    summaries: dict[str, Features] = field(default_factory=dict)

    @classmethod
    def encode(
        cls,
        items: Sequence[Item],
        encoders: Mapping[str, Encoder],
        device: torch.device,
        shared: bool = False,
    ) -> Self:
        """Run the encoders' frozen part on whatever the cache lacks. `shared`: all processes call this."""
        # Texts in order of length are encoded, and later batched, with little padding.
        texts = sorted(dict.fromkeys(caption for item in items for caption in item.captions), key=len)
        place = {text: index for index, text in enumerate(texts)}
        pairs = [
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
        features = {modality: table.resident_on(device) for modality, table in features.items()}
        layouts = {modality: encoders[modality].layout for modality in features}
        return cls(items, texts, torch.tensor(pairs), entries, features, layouts, device)

    def __len__(self) -> int:
        return len(self.items)

    def pair_batch(self, items: Tensor, modality_sets: Sequence[str]) -> PairBatch:
        texts, pairs = self.texts_of(items)
        return PairBatch(
            list(self.chunks(distributed.own_share(items))),
            list(self.chunks(distributed.own_share(texts), "text")),
            len(items),
            len(texts),
            {
                modality_set: self.positives_under(modality_set, items, pairs)
                for modality_set in modality_sets
            },
        )

    def caption_batches(
        self, items: Tensor, modality_set: str, size: int | None = None
    ) -> Iterator[CaptionBatch]:
        """`items` with their captions, `size` at a time."""
        for chunk in self.chunks(items, modality_set, size or CAPTIONED_PER_PASS.get(self.device.type, 16)):
            yield CaptionBatch(chunk, [self.items[item].captions for item in items[chunk.places].tolist()])

    def chunks(self, members: Tensor, modality_set: str = JOINT, size: int | None = None) -> Iterator[Chunk]:
        """Items' features or, for "text", texts'. An item that lacks `modality_set` shows what it has."""
        budget = CHUNK_TOKENS.get(self.device.type, CHUNK_TOKENS["cuda"])
        for group, modalities in self._groups(members, modality_set):
            entries = {name: self._entries(name, members[group]) for name in modalities}
            lengths = torch.stack([self.features[name].lengths[entries[name]] for name in modalities]).sum(0)
            for bucket in length_buckets(lengths.tolist(), budget):
                for part in torch.tensor(bucket).split(size or len(bucket)):
                    yield self._load(group[part], {name: entries[name][part] for name in modalities})

    def _groups(self, members: Tensor, modality_set: str) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        """Places in `members` that have the same modalities, and those of them that `modality_set` shows."""
        if modality_set == "text":
            yield torch.arange(len(members)), ("text",)
            return
        present = torch.stack([entries[members] >= 0 for entries in self.entries.values()], 1)
        kinds = (present * 2 ** torch.arange(len(self.entries))).sum(1)
        for kind in kinds.unique().tolist():
            modalities = tuple(name for bit, name in enumerate(self.entries) if kind >> bit & 1)
            yield (kinds == kind).nonzero()[:, 0], modalities_of(modality_set, modalities) or modalities

    def _entries(self, modality: str, members: Tensor) -> Tensor:
        return members if modality == "text" else self.entries[modality][members]

    def _load(self, places: Tensor, entries: Mapping[str, Tensor]) -> Chunk:
        features, summaries = {}, {}
        for name, wanted in entries.items():
            values, mask = self.features[name].take(wanted, self.device)
            features[name] = Tokens(values, mask, self.layouts[name])
            if name in self.summaries:
                summaries[name] = self.summaries[name].take(wanted, self.device).values[:, 0].float()
        return Chunk(places, features, summaries)

    def has(self, modality_set: str) -> Tensor:
        """[items]: which items have the modality. All have the joint modality set."""
        if modality_set in self.entries:
            return self.entries[modality_set] >= 0
        return torch.full((len(self),), modality_set == JOINT)

    def members(self, modality_set: str) -> Tensor:
        """The items that have the modality set or, for "text", the texts."""
        return (
            torch.arange(len(self.texts))
            if modality_set == "text"
            else self.has(modality_set).nonzero()[:, 0]
        )

    def sample(self, modality_set: str, count: int) -> Tensor:
        """At most `count` of those, evenly spaced."""
        members = self.members(modality_set)
        return members[torch.linspace(0, len(members) - 1, min(count, len(members))).round().long()]

    def texts_of(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct texts of `items`, and the positive pairs, by place in these two lists."""
        place = torch.full((len(self),), -1)
        place[items] = torch.arange(len(items))
        rows = place[self.positives[:, 0]]
        texts, columns = self.positives[rows >= 0, 1].unique(return_inverse=True)
        return texts, torch.stack([rows[rows >= 0], columns], 1)

    def positives_under(self, modality_set: str, items: Tensor, pairs: Tensor) -> Tensor:
        """The `pairs` of items that have `modality_set`.

        Items that differ only in another modality are the same input here, so the first takes the
        captions of all.
        """
        pairs = pairs[self.has(modality_set)[items][pairs[:, 0]]]
        first: dict[object, int] = {}
        contents = (
            tuple(part for part in self.items[item].content_key if modality_set in (JOINT, part[0]))
            for item in items.tolist()
        )
        owners = torch.tensor([first.setdefault(content, place) for place, content in enumerate(contents)])
        if len(first) == len(items):
            return pairs
        return torch.stack([owners[pairs[:, 0]], pairs[:, 1]], 1).unique(dim=0)

    def with_summaries(self, modalities: Sequence[str]) -> Self:
        """Compute the summaries of frozen encoders' tokens once, instead of at every step."""
        summaries = {
            name: self._derive(name, lambda tokens: list(summarise(tokens)[:, None]))
            for name in modalities
            if name in self.features
        }
        return replace(self, summaries=summaries)

    def without_tokens(self, modalities: Sequence[str]) -> Self:
        """For a reader of summaries alone: where those are stored, load only each input's first token."""
        cut = {
            name: replace(table, lengths=torch.ones_like(table.lengths))
            for name, table in self.features.items()
            if name in modalities and name in self.summaries
        }
        return replace(self, features=self.features | cut)

    def condensed(self, condense: Callable[[str, Tokens], Tokens]) -> Self:
        """With a single frozen modality, apply once the pooling that a fusion would do at every step."""
        if len(self.entries) != 1 or (name := next(iter(self.entries))) not in self.summaries:
            return self
        whole = _in_float32(next(self.chunks(self.members(name)[:1], name)).features[name])
        if (pooled := condense(name, whole)) is whole:
            return self
        table = self._derive(name, lambda tokens: condense(name, tokens).rows())
        return replace(
            self, features=self.features | {name: table}, layouts=self.layouts | {name: pooled.layout}
        )

    def _derive(self, modality: str, derive: Callable[[Tokens], list[Tensor]]) -> Features:
        places = []

        def rows() -> Iterator[list[Tensor]]:
            for chunk in self.chunks(self.members(modality), modality):
                places.append(chunk.places)
                yield derive(_in_float32(chunk.features[modality]))

        table = temporary_features(rows(), features_root())
        return table.subset(torch.cat(places).argsort()).resident_on(self.device)


def _in_float32(tokens: Tokens) -> Tokens:
    return tokens.with_values(tokens.values.float())
