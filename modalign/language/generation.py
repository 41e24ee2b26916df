"""Greedy and beam search, with the results of transformers' `generate`.

An item's beams are tokens of one row, each attending to the prompt and to its own ancestors. So the
prompt is read once, the key-value cache is never reordered, and a finished item leaves the batch.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from modalign.language.loss import Embed, attention_bias, log_normalizers
from modalign.language.prompts import pad, padding_mask, trie_slots
from modalign.registry import parameters_of

TOP_K_BLOCK = 128


class Beam(NamedTuple):
    """Generated ids, with the stop token if one came, and their summed log-probability."""

    ids: list[int]
    log_probability: float


class Candidate(NamedTuple):
    """A finished beam. `length` counts its tokens, with the stop token."""

    text: str
    log_probability: float
    length: int

    def score(self, length_penalty: float) -> float:
        """What beam search ranks by: the highest wins."""
        return self.log_probability / self.length**length_penalty


class Decoder(Protocol):
    """A decoder-only model with the key-value cache of one batch."""

    def step(
        self, embeddings: Tensor, positions: Tensor, visible: Tensor, last: int, nodes: Tensor | None = None
    ) -> Tensor:
        """Read N new tokens [R, N, D] that see `visible` [R, N, all so far]; give logits [R, last, V].

        Tokens with one number in `nodes` [R, N], on the CPU, have the same history, and may be computed once.
        """

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows only, in this order."""


class TransformersDecoder:
    """A `Decoder` for any transformers model that obeys a mask [R, 1, N, L] and position ids."""

    def __init__(self, model: Any) -> None:
        from transformers import DynamicCache

        self.model, self.cache = model, DynamicCache()
        # transformers is renaming this argument, one architecture after another.
        renamed = "cache" in parameters_of(model.forward)
        self.options = {"cache" if renamed else "past_key_values": self.cache, "use_cache": True}

    def step(
        self, embeddings: Tensor, positions: Tensor, visible: Tensor, last: int, nodes: Tensor | None = None
    ) -> Tensor:
        mask = attention_bias(visible, embeddings.dtype)[:, None]
        inputs = {"inputs_embeds": embeddings, "attention_mask": mask, "position_ids": positions}
        return self.model(**inputs, **self.options, logits_to_keep=last).logits[:, -last:]

    def keep(self, rows: list[int]) -> None:
        self.cache.batch_select_indices(torch.tensor(rows, device=self.model.device))


def beam_search(
    decoder: Decoder,
    embed: Embed,
    prompts: Sequence[list[int]],
    stops: Collection[int],
    beams: int,
    max_new_tokens: int,
    length_penalty: float,
    device: torch.device,
) -> list[list[Beam]]:
    """Every beam that each prompt finished, best first. With one beam this is greedy search."""
    real = padding_mask(prompts, device, left=True).bool()
    positions = (real.cumsum(1) - 1).clamp(min=0)
    itself = torch.eye(real.shape[1], dtype=torch.bool, device=device)  # Keeps the padding finite.
    visible = (real[:, None] | itself).tril()
    nodes = pad(trie_slots(prompts), torch.device("cpu"), fill=-1, left=True)
    logits = decoder.step(embed(pad(prompts, device, left=True)), positions, visible, last=1, nodes=nodes)
    visible, positions = visible[:, -1:], positions[:, -1:].expand(-1, beams)
    itself = torch.eye(beams, dtype=torch.bool, device=device)

    searches = [_Search(stops, beams, max_new_tokens, length_penalty) for _ in prompts]
    active = searches
    while True:
        # Of so many continuations, enough are no stop tokens to fill the beams.
        log_probabilities, ids = _likeliest(logits, 1 if beams == 1 else beams + len(stops))
        for search, *continuations in zip(active, log_probabilities.tolist(), ids.tolist(), strict=True):
            search.advance(*continuations)
        rows = _compact([not search.done for search in active])
        if not rows:
            return [search.finished for search in searches]
        if len(rows) < len(active):
            decoder.keep(rows)
            active, visible, positions = [active[row] for row in rows], visible[rows], positions[rows]
        parents = torch.tensor([search.parents for search in active], device=device)
        ancestors = visible.take_along_dim(parents[..., None], 1)
        visible, positions = torch.cat([ancestors, itself.expand(len(rows), -1, -1)], -1), positions + 1
        newest = torch.tensor([[beam.ids[-1] for beam in search.running] for search in active], device=device)
        logits = decoder.step(embed(newest), positions, visible, last=beams)


class _Search:
    """One item's beams, under transformers' rules with `early_stopping=False`."""

    def __init__(self, stops: Collection[int], beams: int, max_length: int, length_penalty: float) -> None:
        self.stops, self.beams = stops, beams
        self.max_length, self.length_penalty = max_length, length_penalty
        self.running = [Beam([], 0.0)]
        self.parents: list[int] = []
        self.finished: list[Beam] = []
        self.done = False

    def advance(self, log_probabilities: list[list[float]], ids: list[list[int]]) -> None:
        """Take each running beam's likeliest continuations."""
        continuations = [
            (Beam([*beam.ids, id_], beam.log_probability + log_probability), parent)
            for parent, beam in enumerate(self.running)
            for log_probability, id_ in zip(log_probabilities[parent], ids[parent], strict=True)
        ]
        continuations.sort(key=lambda continuation: -continuation[0].log_probability)
        self.finished += [beam for beam, _ in continuations[: self.beams] if self._ends(beam)]
        self.finished.sort(key=self._score, reverse=True)
        going_on = [(beam, parent) for beam, parent in continuations if not self._ends(beam)]
        # A vocabulary smaller than the number of beams leaves places, which hopeless beams hold.
        going_on += [(Beam(beam.ids, -torch.inf), parent) for beam, parent in going_on[:1]] * self.beams
        self.running = [beam for beam, _ in going_on[: self.beams]]
        self.parents = [parent for _, parent in going_on[: self.beams]]
        self.done = not self.running or (
            len(self.finished) >= self.beams
            and self._score(self.running[0]) <= self._score(self.finished[self.beams - 1])
        )

    def _ends(self, beam: Beam) -> bool:
        return beam.ids[-1] in self.stops or len(beam.ids) == self.max_length

    def _score(self, beam: Beam) -> float:
        return beam.log_probability / len(beam.ids) ** self.length_penalty


def _compact(alive: list[bool]) -> list[int]:
    """The rows that are alive. The last ones fill the gaps, so that most of the cache stays in place."""
    count = sum(alive)
    movers = [row for row in range(count, len(alive)) if alive[row]]
    return [row if alive[row] else movers.pop() for row in range(count)]


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Logits [R, N, V] in; the log-probabilities and ids [R, N, count] of the likeliest tokens out."""
    values, ids = top_k(logits.flatten(0, 1), min(count, logits.shape[-1]))
    log_probabilities = values.float() - log_normalizers(logits.flatten(0, 1))[:, None]
    return log_probabilities.view(*logits.shape[:2], -1), ids.view(*logits.shape[:2], -1)


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` over the rows of [R, V], which looks only into the blocks with the highest maxima."""

    def best(values: Tensor) -> Tensor:
        # Of equal values argmax takes the first, as greedy search must.
        return values.argmax(1, keepdim=True) if count == 1 else values.topk(min(count, values.shape[1]))[1]

    if gap := -logits.shape[1] % TOP_K_BLOCK:
        logits = functional.pad(logits, (0, gap), value=-torch.inf)
    blocks = best(logits.unflatten(1, (-1, TOP_K_BLOCK)).amax(-1))
    ids = (blocks[..., None] * TOP_K_BLOCK + torch.arange(TOP_K_BLOCK, device=logits.device)).flatten(1)
    ids = ids.gather(1, best(logits.gather(1, ids)))
    return logits.gather(1, ids), ids
