"""The test queries and captions that a report shows."""

import math
from dataclasses import replace

import torch

from modalign.comparison.report import CaptionExample, QueryExample
from modalign.comparison.results import Run
from modalign.features.conversations import ConversationDataset

QUERIES_PER_OUTCOME = 2
RESULTS_PER_QUERY = 5
CAPTIONED_ITEMS = 8
SHOWN_TOKENS = 16


@torch.no_grad()
def choose_examples(runs: dict[str, Run]) -> list[QueryExample] | list[CaptionExample]:
    first = next(iter(runs.values()))
    if isinstance(first.test, ConversationDataset):
        return _answers(runs, first.test)
    return _captions(runs) if first.scores.captions else _queries(runs)


def _answers(runs: dict[str, Run], test: ConversationDataset) -> list[CaptionExample]:
    examples = []
    for place in range(0, len(test.examples), math.ceil(len(test.examples) / CAPTIONED_ITEMS)):
        item = test.examples[place]
        turns = item.conversations[0].turns
        reply = next(number for number, turn in enumerate(turns) if turn.role == "assistant")
        written = {method: run.scores.captions[place] for method, run in runs.items()}
        question = " ".join(turn.text for turn in turns[:reply])
        examples.append(CaptionExample(replace(item, captions=(turns[reply].text,)), written, [], question))
    return examples


def _queries(runs: dict[str, Run]) -> list[QueryExample]:
    """Drawn at random from each outcome: both strategies right, only one of them, and neither."""
    ranks = {method: next(iter(run.scores.ranks.values())).to_media for method, run in runs.items()}
    leaders = list(ranks.values())[:2]
    outcome = 2 * (leaders[0] > 1) + (leaders[-1] > 1)
    shuffled = torch.randperm(len(outcome), generator=torch.Generator().manual_seed(0))
    chosen = torch.cat([shuffled[outcome[shuffled] == kind][:QUERIES_PER_OUTCOME] for kind in range(4)])

    found = {}
    for method, run in runs.items():
        run.trial.model.load_towers()
        network, test = run.trial.model.network, run.test
        media = network.embed_chunks(test.chunks(torch.arange(len(test))))
        cosines = network.embed_chunks(test.chunks(chosen, "text")) @ media.T
        found[method] = cosines.topk(min(RESULTS_PER_QUERY, len(test))).indices.tolist()
    examples = []
    for row, text in enumerate(chosen.tolist()):
        right = test.positives[test.positives[:, 1] == text, 0].tolist()
        results = {
            method: [(test.items[item], item in right) for item in top[row]] for method, top in found.items()
        }
        standing = {method: int(rank[text]) for method, rank in ranks.items()}
        examples.append(QueryExample(test.texts[text], test.items[right[0]], results, standing))
    return examples


def _captions(runs: dict[str, Run]) -> list[CaptionExample]:
    """Evenly spaced over the split, so that they are not picked for looking good."""
    first = next(iter(runs.values()))
    test, modality_set = first.test, first.trial.model.spec.modality_sets[0]
    examples = []
    for item in test.sample(modality_set, CAPTIONED_ITEMS):
        words = []
        if "converter" in runs:
            model = runs["converter"].trial.model
            model.load_towers()
            prefix = model.network.output_tokens(
                model.network.encode(next(test.chunks(item[None], modality_set)))
            )
            words = model.language_model.nearest_words(prefix.rows()[0][:SHOWN_TOKENS])
        written = {method: run.scores.captions[item] for method, run in runs.items()}
        examples.append(CaptionExample(test.items[item], written, words))
    return examples
