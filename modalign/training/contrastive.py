"""The retrieval objective: each item nearer to its own captions than to the batch's others."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from modalign import distributed
from modalign.evaluation import rank_embeddings
from modalign.models.model import Model
from modalign.training.corpus import Corpus
from modalign.training.embedding import embed_items, embed_texts, embed_view
from modalign.training.loop import Objective

EXCLUDED = -1e4


def contrastive_loss(logits: Tensor, links: Tensor) -> Tensor:
    """logits [B, T], links [L, 2] -> the mean over links of a softmax loss in each direction.

    A link competes only with wrong answers: an item's other captions, and the other items of a
    shared caption, are not negatives.
    """
    items, texts = links.to(logits.device).T
    wrong = logits.index_put((items, texts), logits.new_tensor(EXCLUDED))
    rivals = torch.stack([wrong.logsumexp(1)[items], wrong.logsumexp(0)[texts]])
    return F.softplus(rivals - logits[items, texts]).mean()


class Contrastive(Objective):
    """With several media, the loss is the mean over the fused view and each medium alone."""

    higher_is_better = True

    def __init__(self, model: Model, train: Corpus, validation: Corpus) -> None:
        super().__init__(model, train, validation, {"alignment": model.alignment, **model.towers})
        self.start_is_model = model.spec.start != "random"

    def loss(self, items: Tensor, step: int) -> Tensor:
        model, corpus = self.model, self.train_corpus
        texts, links = corpus.texts_of(items)
        views = model.spec.views
        media = _gathered(lambda own: embed_items(model, corpus, own, views), items)
        captions = _gathered(lambda own: embed_texts(model, corpus, own), texts)
        # Every process works out the whole loss, so the scale's gradient would be counted by each.
        scale = model.retrieval.logit_scale
        scale = scale if distributed.rank() == 0 else scale.detach()
        losses = []
        for column, view in enumerate(views):
            distinct, own_links = corpus.without_copies(view, items, links)
            present = corpus.has(view)[items] & distinct
            if present.any():
                logits = scale * (media[:, column] @ captions.T).float()
                if not present.all():
                    logits = logits.masked_fill(~present.to(model.device)[:, None], EXCLUDED)
                losses.append(contrastive_loss(logits, own_links[present[own_links[:, 0]]]))
        return torch.stack(losses).mean()

    def validate(self) -> float:
        media, texts, links = embed_view(self.model, self.validation_corpus, self.model.spec.views[0])
        if not (media.vectors.isfinite().all() and texts.vectors.isfinite().all()):
            return torch.nan
        return rank_embeddings(media.vectors.to(self.model.device), texts.vectors, links).mean_recall


def _gathered(embed: Callable[[Tensor], Tensor], members: Tensor) -> Tensor:
    """All processes' embeddings, with gradients through this one's; summed, they are the whole gradient."""
    if distributed.world_size() == 1:
        return embed(members)
    own = distributed.own_share(torch.arange(len(members)))
    # With fewer members than processes, an idle one still needs the shape.
    mine = embed(members[own] if len(own) else members[:1])[: len(own)]
    everyone = mine.new_zeros(len(members), *mine.shape[1:])
    everyone[own] = mine.detach()
    distributed.sum_over_processes([everyone])
    return everyone.index_put((own,), mine)
