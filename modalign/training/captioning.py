"""The caption objective: a language model, given the fused tokens, should write the item's captions."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from modalign import distributed
from modalign.encoders import Tokens
from modalign.models.model import Model
from modalign.models.spec import media_of_view
from modalign.training.corpus import Corpus
from modalign.training.loop import Objective

VALIDATION_ITEMS = 128  # Each costs a pass through the language model, at every validation.
ITEMS_PER_PASS = {"cpu": 16, "cuda": 128}


def prefixes(
    model: Model, corpus: Corpus, items: Tensor, view: str, per_pass: int | None = None
) -> Iterator[tuple[Tensor, tuple[str, ...], Tokens]]:
    """Yield places in `items`, their media under `view` (all they have, if not that), and their prefix."""
    for group, modalities in corpus.groups(items, model.device):
        media = media_of_view(view, modalities) or modalities
        for places in group.split(per_pass or ITEMS_PER_PASS.get(model.device.type, 16)):
            yield places, media, model.alignment(corpus.batch(model, media, items[places]))


def caption_losses(
    model: Model, corpus: Corpus, items: Tensor, captions: Sequence[Sequence[str]], view: str
) -> tuple[Tensor, Tensor]:
    """The summed loss of `captions[i]` given the media of `items[i]`, and its token count: [n], [n]."""
    losses, counts = (torch.zeros(len(items), device=model.device) for _ in range(2))
    for places, media, prefix in prefixes(model, corpus, items, view):
        texts = [captions[place] for place in places.tolist()]
        loss, count = model.language_model.caption_loss(prefix, media, texts, model.prompt_for(media))
        losses[places], counts[places] = loss, count.float()
    return losses, counts


class Captioning(Objective):
    """With several media, every other step shows one of them alone, so that each can caption by itself."""

    higher_is_better = False

    def __init__(self, model: Model, train: Corpus, validation: Corpus) -> None:
        super().__init__(model, train, validation, {"alignment": model.alignment, **model.towers})

    def loss(self, items: Tensor, step: int) -> Tensor:
        media = self.model.spec.media
        view = media[step // 2 % len(media)] if step % 2 else self.model.spec.views[0]
        own = distributed.own_share(items)
        total, count = self._totals(self.train_corpus, own, view)
        everyone = torch.stack([total.detach(), count])
        distributed.sum_over_processes([everyone])
        # The value is the whole batch's, and the gradient this process's part of it.
        return (total - total.detach() + everyone[0]) / everyone[1]

    def validate(self) -> float:
        corpus, view = self.validation_corpus, self.model.spec.views[0]
        total, count = self._totals(corpus, corpus.sample(view, VALIDATION_ITEMS), view)
        return float(total / count)

    def _totals(self, corpus: Corpus, items: Tensor, view: str) -> tuple[Tensor, Tensor]:
        captions = [corpus.items[item].captions for item in items.tolist()]
        losses, counts = caption_losses(self.model, corpus, items, captions, view)
        return losses.sum(), counts.sum()
