"""Measure an LSTM against a transformer as related words move apart, on synthetic sentences.

    python scripts/compare_lstm.py [--distances 2 8 32 64] [--steps 200] [--seeds 3]

docs/explain.md has the method and the figures.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from statistics import mean

import torch
from torch import Tensor, nn

from modalign.encoders import LstmEncoder, TextEncoder

ANIMALS = ["cat", "dog", "fox", "owl", "hen", "cow", "bee", "ant"]
FILLERS = ["then", "very", "slowly", "there", "again", "often", "so", "far"]
VOCABULARY = [*ANIMALS, *FILLERS, "chased", "it"]  # Learned by the tokenizer, so each word is one token.
BATCH_SIZE = 32
TEST_SIZE = 512
LEARNING_RATE = 0.01

type Build = Callable[[], LstmEncoder | TextEncoder]
type Task = Callable[[random.Random], tuple[str, int]]

transformer = partial(TextEncoder.for_training, VOCABULARY, width=32, layers=1, dropout=0.0, norm_first=True)
ENCODERS: dict[str, Build] = {
    "LSTM": partial(LstmEncoder.for_training, VOCABULARY, width=40, layers=1),
    "transformer": transformer,
    "transformer, no positions": partial(transformer, positions="none"),
}


def far_apart(distance: int, draw: random.Random) -> tuple[str, int]:
    """Which animal is "it" in "fox then so far it"? The two lie `distance` words apart."""
    animal = draw.choice(ANIMALS)
    return " ".join([animal, *draw.choices(FILLERS, k=distance - 1), "it"]), ANIMALS.index(animal)


def who_chased(draw: random.Random) -> tuple[str, int]:
    """Which animal did the chasing in "fox chased hen"? Only the order tells."""
    chaser, chased = draw.sample(ANIMALS, 2)
    return f"{chaser} chased {chased}", ANIMALS.index(chaser)


def accuracy(build: Build, task: Task, steps: int, seed: int) -> float:
    """Train on fresh sentences, the same for every encoder, and give the test percentage."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    encoder = build()
    classifier = nn.Linear(encoder.width, len(ANIMALS))
    optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()], LEARNING_RATE)

    def answer(count: int) -> tuple[Tensor, Tensor]:
        sentences, labels = zip(*(task(draw) for _ in range(count)), strict=True)
        ids = torch.tensor(encoder.tokenize(list(sentences)))
        tokens = encoder(ids, torch.ones_like(ids, dtype=torch.bool))
        return classifier(tokens.values[:, -1]), torch.tensor(labels)  # [END] has seen every word.

    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(*answer(BATCH_SIZE)).backward()
        optimizer.step()
    with torch.no_grad():
        logits, labels = answer(TEST_SIZE)
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--distances", type=int, nargs="+", default=[2, 8, 32, 64])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)

    tasks: dict[str, Task] = {f"distance {far}": partial(far_apart, far) for far in options.distances}
    tasks["word order"] = who_chased
    print("| encoder | parameters |", " | ".join(tasks), "|")
    print("|---" * (len(tasks) + 2) + "|")
    for name, build in ENCODERS.items():
        weights = dict(build().named_parameters())
        del weights["embedding.weight"]  # Mostly rows for bytes that these sentences never use.
        cells = [name, f"{sum(weight.numel() for weight in weights.values()):,}"]
        for task in tasks.values():
            scores = [accuracy(build, task, options.steps, seed) for seed in range(options.seeds)]
            cells.append(f"{mean(scores):.0f} ({min(scores):.0f}–{max(scores):.0f})")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
