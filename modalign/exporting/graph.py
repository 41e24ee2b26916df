"""What one exported file computes: from prepared inputs to an embedding or a prefix."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.models.connector import Encoded
from modalign.models.embedder import Embedder
from modalign.models.model import Model, RetrievalModel


class Graph(nn.Module):
    """The encoders of `modalities`, then the network. Inputs of one fixed length have no mask."""

    def __init__(self, model: Model, modalities: Sequence[str]) -> None:
        super().__init__()
        encoders = {modality: model.encoder(modality) for modality in modalities}
        self.modalities = list(modalities)
        self.network = model.network
        self.examples = {
            modality: sorted((encoder.prepare(raw) for raw in encoder.examples()), key=len)
            for modality, encoder in encoders.items()
        }
        self.ragged = {modality for modality, rows in self.examples.items() if len(rows[0]) != len(rows[-1])}
        self.outputs = ["embedding"] if isinstance(model, RetrievalModel) else ["prefix", "prefix_mask"]
        self.eval()

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """Each input's name, and the names of its axes that may have any size."""
        axes = {}
        for modality in self.modalities:
            axes[modality] = {0: "batch"}
            if modality in self.ragged:
                axes[modality] = axes[f"{modality}_mask"] = {0: "batch", 1: f"{modality}_length"}
        return axes

    def example_batch(self, places: Sequence[int]) -> dict[str, Tensor]:
        """Inputs made of these examples, which are in order of length."""
        batch = {}
        for modality, rows in self.examples.items():
            batch[modality], batch[f"{modality}_mask"] = Tokens.pad([rows[i % len(rows)] for i in places])
        return {name: batch[name] for name in self.dynamic_axes()}

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Prepared [B, L, ...] and masks [B, L] -> embedding [B, E], or prefix [B, K, D] and mask."""
        encoded = {}
        for modality in self.modalities:
            values = inputs[modality]
            mask = inputs.get(f"{modality}_mask", torch.ones(values.shape[:2], dtype=torch.bool))
            encoded[modality] = Encoded.of(self.network.towers[modality](values, mask))
        if isinstance(self.network, Embedder):
            return (self.network.embed(encoded),)
        return tuple(self.network.output_tokens(encoded))
