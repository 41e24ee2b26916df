"""The network that embeds: pictures, sounds and captions become vectors in one space."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from modalign import distributed
from modalign.encoders import Tokens
from modalign.encoders.batching import restore_order
from modalign.encoders.layers import masked_softmax
from modalign.features.dataset import Chunk, PairBatch, in_order, modalities_of
from modalign.fusion import Standardise
from modalign.hardware import upload
from modalign.models.connector import Connector, Encoded, Loss, feed_forward
from modalign.models.rerankers import build_reranker
from modalign.models.spec import ModelSpec

# The length of a closed-form embedding: weights of the usual size then learn at one pace.
INITIAL_NORM = 16.0
MAX_LOGIT_SCALE = 100.0
INITIAL_LOGIT_SCALE = 14.0
EXCLUDED = -1e4  # A logit that takes no part in a softmax.


class Embedder(Connector):
    """An embedding is the sum of a few terms, scaled to unit length. `spec.start` says which.

    A picture or sound has the readout of its fused tokens. With the `teacher` and `random` starts, that
    is all. With `cca` and `aligned`, a linear shortcut from the encoder's summary runs beside it, and with
    `aligned` the encoder's own embedding too. A caption has a linear shortcut and an MLP of its summary, and
    a head that reads its words.
    """

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        self.modality_sets = spec.modality_sets
        self.embedding_dim = spec.embedding_dim
        self.aligned = spec.start == "aligned"
        widths = {name: 2 * spec.encoders[name].width for name in _with_shortcuts(spec)}
        self.summary_norms = nn.ModuleDict(
            {
                name: Standardise(width, dropout / 3 if name == "text" else dropout)
                for name, width in widths.items()
            }
        )
        self.shortcuts = nn.ModuleDict(
            {name: nn.Linear(width, spec.embedding_dim, bias=False) for name, width in widths.items()}
        )
        if self.fusion is not None:
            self.readout = Readout(spec.output_dim, spec.embedding_dim)
            self.text_head = feed_forward(widths["text"], spec.embedding_dim)
            # Aligned models were trained at about the highest scale. Below it, recall is traded for margins.
            scale = MAX_LOGIT_SCALE if self.aligned else INITIAL_LOGIT_SCALE
            self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
            self._begin_at_zero(spec)
        self.word_head = None
        if self.fusion is not None and spec.word_dim:
            self.word_head = WordHead(
                spec.encoders["text"].width, spec.word_dim, spec.embedding_dim, dropout / 3
            )
        self.reranker = build_reranker(spec)

    def forward(self, batch: PairBatch, teacher_weight: float = 0.0) -> Loss:
        """The contrastive loss of a batch: the mean over all modalities fused and each alone."""
        media, texts = self.embed_batch(batch)  # [items, modality sets, E] and [texts, E]
        losses = []
        for modality_set, positives in enumerate(batch.positives.values()):
            if not len(positives):
                continue
            loss = contrastive_loss(self.logit_scale * (media[:, modality_set] @ texts.T).float(), positives)
            if batch.targets:
                media_targets, text_targets = batch.targets
                paired = upload(positives[:, 0].unique(), media.device)
                media_cosines = (media * media_targets).sum(-1)[paired, modality_set]
                loss += teacher_weight * (2 - media_cosines.mean() - (texts * text_targets).sum(-1).mean())
            losses.append(loss)
        return Loss(torch.stack(losses).mean())

    def embed_batch(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Each process embeds its share, and gets the others' embeddings."""
        media, texts = self.embed_items(batch.media, self.modality_sets), self.embed_chunks(batch.texts)
        return distributed.gather(media, batch.item_count), distributed.gather(texts, batch.text_count)

    def embed(self, inputs: Mapping[str, Encoded]) -> Tensor:
        """Texts, or the modalities of items -> [B, E], unit length."""
        terms = []
        if self.fusion is not None and "text" not in inputs:
            terms.append(self.readout(self.fuse(inputs)))
        for modality, (tokens, summary) in inputs.items():
            if self.aligned:  # The summary begins with the encoder's own embedding.
                terms.append(INITIAL_NORM * F.normalize(summary.chunk(2, -1)[0], dim=-1))
            if modality in self.shortcuts:
                standard = self.summary_norms[modality](summary)
                terms.append(self.shortcuts[modality](standard))
                if modality == "text" and self.fusion is not None:
                    terms.append(self.text_head(standard))
            if modality == "text" and self.word_head:
                terms.append(self.word_head(tokens))
        return F.normalize(torch.stack([term.float() for term in terms]).sum(0), dim=-1)

    def embed_items(self, chunks: Iterable[Chunk], modality_sets: Sequence[str]) -> Tensor:
        """[items, modality sets, E]; zero where an item lacks the modality."""
        return self._over_chunks(partial(self._embed_each_set, modality_sets), chunks)

    def embed_chunks(self, chunks: Iterable[Chunk]) -> Tensor:
        """[inputs, E], each from all that its chunk holds."""
        return self._over_chunks(lambda chunk: self.embed(self.encode(chunk)), chunks)

    def reranker_tokens(self, chunks: Iterable[Chunk]) -> list[Tensor]:
        """Each input's tokens, as the re-ranker reads them. No gradient reaches an encoder."""
        assert self.reranker is not None
        batches = []
        for chunk in chunks:
            with torch.no_grad():
                encoded = self.encode(chunk)
            batches.append((chunk.places.tolist(), self.reranker.project(encoded).rows()))
        return restore_order(batches)

    @property
    def logit_scale(self) -> Tensor:
        return self.log_scale.exp().clamp(max=MAX_LOGIT_SCALE)

    def _embed_each_set(self, modality_sets: Sequence[str], chunk: Chunk) -> Tensor:
        encoded = self.encode(chunk)
        shown = [modalities_of(modality_set, list(encoded)) for modality_set in modality_sets]
        vectors = {
            names: self.embed({name: encoded[name] for name in names})
            for names in dict.fromkeys(shown)
            if names
        }
        absent = next(iter(encoded.values())).summary.new_zeros(len(chunk.places), self.embedding_dim)
        return torch.stack([vectors.get(names, absent) for names in shown], 1)

    def _over_chunks(self, embed: Callable[[Chunk], Tensor], chunks: Iterable[Chunk]) -> Tensor:
        """This is also gradient caching: where an encoder learns and a batch has several chunks, only
        embeddings are kept, and each chunk runs again once its gradient is known."""
        several = torch.is_grad_enabled() and len(chunks := list(chunks)) > 1

        def run(chunk: Chunk) -> Tensor:
            if not several or chunk.summaries.keys() == chunk.features.keys():
                return embed(chunk)
            # The tensor tells `checkpoint` which GPU's random state to restore for dropout.
            return checkpoint(lambda _: embed(chunk), self.log_scale.detach(), use_reentrant=False)

        return in_order(run, chunks)

    def _begin_at_zero(self, spec: ModelSpec) -> None:
        """Where a closed form or the encoders give a first embedding, training adds to it from zero."""
        added: list[nn.Module] = [] if spec.start == "random" else [self.text_head[-1], self.shortcuts]
        if spec.start in ("cca", "aligned"):
            added.append(self.readout)
        for parameter in nn.ModuleList(added).parameters():
            nn.init.zeros_(parameter)


def _with_shortcuts(spec: ModelSpec) -> list[str]:
    if spec.fusion == "zero-shot":
        return []
    return list(spec.encoders) if spec.start in ("cca", "aligned") else ["text"]


class Readout(nn.Module):
    """From any fusion's tokens to one vector: attention pooling by one query, then a linear map."""

    def __init__(self, width: int, embedding_dim: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(width))
        self.output = nn.Linear(width, embedding_dim)

    def forward(self, tokens: Tokens) -> Tensor:
        """Tokens [B, K, D] -> [B, E]."""
        weights = masked_softmax(tokens.values @ self.query, tokens.mask)
        return self.output((weights[:, None] @ tokens.values)[:, 0])


class WordHead(nn.Module):
    """Each feature takes the word that excites it most, so one telling word is not lost in a mean."""

    def __init__(self, width: int, hidden_dim: int, embedding_dim: int, dropout: float) -> None:
        super().__init__()
        self.norms = nn.ModuleDict({"text": Standardise(width, dropout)})
        self.features = nn.Linear(width, hidden_dim)
        self.output = nn.Linear(hidden_dim, embedding_dim)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, words: Tokens) -> Tensor:
        """Tokens [T, N, D] -> [T, E]."""
        features = self.features(self.norms["text"](words.values))
        padding = (~words.mask)[..., None].to(features.dtype) * EXCLUDED
        return self.output(F.gelu(_max_over_tokens(features + padding)))


def _max_over_tokens(values: Tensor) -> Tensor:
    """[T, N, D] -> [T, D]. On a CPU, pooling finds the maximum and its gradient several times as fast."""
    if values.is_cpu and values.requires_grad:
        return F.adaptive_max_pool2d(values[:, None].permute(0, 3, 1, 2), 1).flatten(1)
    return values.amax(1)


def contrastive_loss(logits: Tensor, positives: Tensor) -> Tensor:
    """logits [B, T], positives [P, 2] -> the mean over positive pairs of a softmax loss in each direction.

    A pair competes only with wrong answers: an item's other captions, and the other items of a shared
    caption, are not negatives. Nor is an item that has no pair.
    """
    items, texts = upload(positives, logits.device).T
    wrong = logits.index_put((items, texts), logits.new_full((), EXCLUDED))
    unpaired = torch.ones_like(logits[:, :1], dtype=torch.bool).index_fill_(0, items, False)
    rivals = torch.stack(
        [wrong.logsumexp(1)[items], wrong.masked_fill(unpaired, EXCLUDED).logsumexp(0)[texts]]
    )
    return F.softplus(rivals - logits[items, texts]).mean()
