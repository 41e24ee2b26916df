"""The objective of a re-ranker: tell right pairs from the wrong ones that the embeddings rank highest."""

import torch
from torch import Tensor

from modalign import distributed
from modalign.encoders import Tokens
from modalign.models.model import Model
from modalign.training.calibration import choose_rerank_weight
from modalign.training.contrastive import EXCLUDED, contrastive_loss
from modalign.training.corpus import Corpus
from modalign.training.embedding import embed_items, embed_texts, media_tokens, word_tokens
from modalign.training.loop import Objective

HARD_ITEMS_PER_TEXT = 6
HARD_TEXTS_PER_ITEM = 8
LOGIT_SCALE = 20.0


class Matching(Objective):
    """Runs after retrieval training and leaves its weights alone, so plain scores stay comparable."""

    higher_is_better = True

    def __init__(self, model: Model, train: Corpus, validation: Corpus) -> None:
        assert model.reranker is not None
        condensed = train.condensed(model, model.reranker.media)
        super().__init__(model, condensed, validation, {"reranker": model.reranker})
        self.view = model.spec.views[0]
        with torch.no_grad():
            self.item_vectors = embed_items(model, train, train.members(self.view), [self.view])[:, 0].cpu()
            self.text_vectors = embed_texts(model, train, train.members("text")).cpu()

    def loss(self, items: Tensor, step: int) -> Tensor:
        model, corpus = self.model, self.train_corpus
        texts, links = corpus.texts_of(items)
        pairs = self._hard_pairs(items, texts, links).to(model.device)
        media = torch.stack(media_tokens(model, corpus, items, self.view))
        words = Tokens.pad(word_tokens(model, corpus, texts))
        rows, columns = pairs.nonzero().T
        paired_words = Tokens(words.values.index_select(0, columns), words.mask[columns])
        scores = LOGIT_SCALE * self.parts["reranker"](media.index_select(0, rows), paired_words).float()
        logits = scores.new_full(pairs.shape, EXCLUDED).index_put((rows, columns), scores)
        # The head is small, so every process takes the whole batch and an equal share of the gradient.
        loss = contrastive_loss(logits, links)
        return torch.lerp(loss.detach(), loss, 1 / distributed.world_size())

    def _hard_pairs(self, items: Tensor, texts: Tensor, links: Tensor) -> Tensor:
        """[B, T]: the right pairs, and each item's and each text's nearest wrong ones."""
        cosines = self.item_vectors[items] @ self.text_vectors[texts].T
        cosines[links[:, 0], links[:, 1]] = EXCLUDED
        pairs = cosines == cosines.new_tensor(EXCLUDED)
        for axis, count in enumerate((HARD_ITEMS_PER_TEXT, HARD_TEXTS_PER_ITEM)):
            pairs.scatter_(axis, cosines.topk(min(count, pairs.shape[axis]), axis).indices, True)
        return pairs

    def validate(self) -> float:
        return choose_rerank_weight(self.model, self.validation_corpus)[1]
