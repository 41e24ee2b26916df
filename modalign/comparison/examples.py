"""The test queries and captions that a report shows."""

import torch

from modalign.comparison.report import CaptionExample, QueryExample
from modalign.comparison.tables import Run
from modalign.training.captioning import prefixes
from modalign.training.corpus import Corpus
from modalign.training.embedding import embed_items, embed_texts

QUERIES_PER_OUTCOME = 2
RESULTS_PER_QUERY = 5
CAPTIONED_ITEMS = 8
SHOWN_TOKENS = 16


@torch.no_grad()
def choose_examples(runs: dict[str, list[Run]], test: Corpus) -> list[QueryExample] | list[CaptionExample]:
    first_seed = {method: seeds[0] for method, seeds in runs.items()}
    captioning = next(iter(first_seed.values())).trial.model.spec.language
    return _captions(first_seed, test) if captioning else _queries(first_seed, test)


def _queries(runs: dict[str, Run], test: Corpus) -> list[QueryExample]:
    """Drawn at random from each outcome: both strategies right, only one of them, and neither."""
    ranks = {method: run.scores.ranks.to_media for method, run in runs.items() if run.scores.ranks}
    leaders = list(ranks.values())[:2]
    outcome = 2 * (leaders[0] > 1) + (leaders[-1] > 1)
    shuffled = torch.randperm(len(outcome), generator=torch.Generator().manual_seed(0))
    chosen = torch.cat([shuffled[outcome[shuffled] == kind][:QUERIES_PER_OUTCOME] for kind in range(4)])

    found = {}
    for method, run in runs.items():
        model = run.trial.model
        media = embed_items(model, test, torch.arange(len(test)), model.spec.views[:1])[:, 0]
        cosines = embed_texts(model, test, chosen) @ media.T
        found[method] = cosines.topk(min(RESULTS_PER_QUERY, len(test))).indices.tolist()
    examples = []
    for row, text in enumerate(chosen.tolist()):
        right = test.links[test.links[:, 1] == text, 0].tolist()
        results = {
            method: [(test.items[item], item in right) for item in top[row]] for method, top in found.items()
        }
        standing = {method: int(rank[text]) for method, rank in ranks.items()}
        examples.append(QueryExample(test.texts[text], test.items[right[0]], results, standing))
    return examples


def _captions(runs: dict[str, Run], test: Corpus) -> list[CaptionExample]:
    """Evenly spaced over the split, so that they are not picked for looking good."""
    view = next(iter(runs.values())).trial.model.spec.views[0]
    examples = []
    for item in test.sample(view, CAPTIONED_ITEMS):
        words = []
        if "converter" in runs:
            model = runs["converter"].trial.model
            _, _, prefix = next(prefixes(model, test, item[None], view))
            words = model.language_model.nearest_words(prefix.rows()[0][:SHOWN_TOKENS])
        written = {method: run.scores.captions[item] for method, run in runs.items()}
        examples.append(CaptionExample(test.items[item], written, words))
    return examples
