"""Cached features to the recall at which FuseMix's recipe ends."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.evaluation import rank_embeddings
from modalign.features.dataset import FeatureDataset
from modalign.models.scoring import embed_dataset
from modalign.settings import resolve_settings
from modalign.training.cca import fit_cca
from modalign.training.experiment import Experiment
from scripts.benchmark.inputs import Setup, pictures_only
from scripts.benchmark.timing import OURS, Row

CPU = torch.device("cpu")
EPOCHS = 60
BATCH = 1000


class Adapter(nn.Module):
    """Residual MLP blocks with heavy dropout, then a projection."""

    def __init__(self, width: int, depth: int = 4) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Dropout(0.6),
                nn.Linear(4 * width, width),
            )
            for _ in range(depth)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 512))

    def forward(self, values: Tensor) -> Tensor:
        for block in self.blocks:
            values = values + block(values)
        return F.normalize(self.output(values), dim=-1)


def pooled(dataset: FeatureDataset) -> tuple[Tensor, Tensor]:
    """Class tokens, and mean word tokens."""
    images, texts = (
        dataset.summaries[name].take(dataset.members(name), CPU).values[:, 0] for name in ("image", "text")
    )
    return images.chunk(2, 1)[0].float(), texts.chunk(2, 1)[1].float()


def fusemix(train: FeatureDataset, validation: FeatureDataset) -> float:
    """Mixup of pairs of pooled features, with one coefficient for both sides, under a contrastive loss."""
    images, texts = pooled(train)
    adapters = nn.ModuleList([Adapter(images.shape[1]), Adapter(texts.shape[1])])
    steps = EPOCHS * max(len(train) // BATCH, 1)
    optimizer = torch.optim.AdamW(adapters.parameters(), 1e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, steps, pct_start=0.05)
    for _ in range(steps):
        first, second = train.positives[torch.randint(len(train.positives), (2, BATCH // 2))]
        share = torch.rand(())
        mixed = [side[first[:, k]].lerp(side[second[:, k]], share) for k, side in enumerate((images, texts))]
        logits, labels = adapters[0](mixed[0]) @ adapters[1](mixed[1]).T / 0.07, torch.arange(BATCH // 2)
        optimizer.zero_grad()
        (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        embedded = [adapter(side) for adapter, side in zip(adapters.eval(), pooled(validation), strict=True)]
    return rank_embeddings(*embedded, validation.positives).mean_recall


def features_to_recall(setup: Setup) -> Iterator[Row]:
    experiment = Experiment(resolve_settings(preset="fast", device="cpu"), pictures_only(setup.pairs))
    train, validation = experiment.dataset("train"), experiment.dataset("val")

    def ours() -> float:
        """Our closed form, from the same pooled features. The row shows whether it suffices."""
        model = experiment.new_model(experiment.spec("cca", 16), seed=0)
        fit_cca(model, train, validation)
        media, texts, positives = embed_dataset(model, validation, "image")
        return rank_embeddings(media.vectors, texts.vectors, positives).mean_recall

    yield Row(
        f"Cached features of {len(train):,} pictures to FuseMix's recall",
        ours,
        {"FuseMix": lambda: fusemix(train, validation)},
        lambda results: (
            f"mean recall on validation: ours {results[OURS]:.1f}, FuseMix {results['FuseMix']:.1f}"
        ),
    )
