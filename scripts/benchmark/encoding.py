"""Raw files to embeddings."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import soundfile
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from modalign.datasets import Pairs
from modalign.encoders import load_encoder
from modalign.settings import Settings
from scripts.benchmark import inputs
from scripts.benchmark.timing import OURS, Row, worst_cosine

# Model, timm's build of the same architecture, operations a picture, and pictures to time.
PICTURE_MODELS = (
    (Settings.image_encoder, "vit_small_patch14_dinov2", 12.2e9, 32),
    ("google/siglip-base-patch16-224", "vit_base_patch16_siglip_224", 35.4e9, 16),
)
PEER_BATCH = 8


class Pooled(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixel_values=pixels.to(self.model.dtype)).pooler_output


@torch.inference_mode()
def in_batches(run: Callable[[Any], Any], prepare: Callable[[list[Path]], Any], files: list[Path]) -> Tensor:
    batches = (files[start : start + PEER_BATCH] for start in range(0, len(files), PEER_BATCH))
    return torch.cat([torch.as_tensor(run(prepare(batch))) for batch in batches])


def pictures(pairs: Pairs, folder: Path) -> Iterator[Row]:
    for name, architecture, flops, count in PICTURE_MODELS:
        yield from _picture_rows(pairs, folder, name, architecture, flops, count)


def _picture_rows(
    pairs: Pairs, folder: Path, name: str, architecture: str, flops: float, count: int
) -> Iterator[Row]:
    encoder = load_encoder(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    whole = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    plain = Pooled(getattr(whole, "vision_model", whole)).eval()
    halved = copy.deepcopy(plain).bfloat16()
    by_timm = timm.create_model(architecture, img_size=224, num_classes=0).eval()  # Random weights: as fast.
    transform = timm.data.create_transform(224)
    graph = folder / f"{architecture}.onnx"
    torch.onnx.export(
        plain, (torch.zeros(PEER_BATCH, 3, 224, 224),), graph, input_names=["pixels"], verbose=False
    )
    session = onnxruntime.InferenceSession(graph)

    def processed(batch: list[Path]) -> Tensor:
        return processor([Image.open(file) for file in batch], return_tensors="pt")["pixel_values"]

    def transformed(batch: list[Path]) -> Tensor:
        return torch.stack([transform(Image.open(file)) for file in batch])

    def by_runtime(pixels: Tensor) -> Any:
        return session.run(None, {"pixels": pixels.numpy()})[0]

    for label, size, share in (("224 px", (224, 224), 1), ("12-megapixel", (4000, 3000), 2)):
        files = inputs.jpegs(pairs.items[: count // share], folder, size)
        yield Row(
            f"{name}, {len(files)} {label} JPEGs",
            lambda files=files: encoder.encode(files).values[:, 0],
            {
                "transformers": partial(in_batches, plain, processed, files),
                "timm": partial(in_batches, by_timm, transformed, files),
                "ONNX Runtime": partial(in_batches, by_runtime, processed, files),
            },
            worst_cosine("transformers"),
            _if_native(encoder, {"transformers, bfloat16": partial(in_batches, halved, processed, files)}),
            flops=flops * len(files),
        )


def texts(pairs: Pairs, folder: Path) -> Iterator[Row]:
    encoder = load_encoder(Settings.text_encoder)
    plain = SentenceTransformer(Settings.text_encoder, device="cpu")
    halved = copy.deepcopy(plain).bfloat16()
    for label, count, most_joined in (("short", 1000, 1), ("mixed-length", 250, 8)):
        given = inputs.captions(pairs.items, count, most_joined)
        yield Row(
            f"MiniLM, {len(given)} {label} captions",
            lambda given=given: encoder.encode(given).mean(),
            {"sentence-transformers": partial(plain.encode, given)},
            worst_cosine("sentence-transformers"),
            _if_native(
                encoder, {"sentence-transformers, bfloat16": partial(halved.encode, given, batch_size=64)}
            ),
            flops=21.2e6 * sum(map(len, encoder.tokenize(given))),
        )


def sounds(pairs: Pairs, folder: Path) -> Iterator[Row]:
    encoder, exact = (load_encoder(Settings.audio_encoder, precision=each) for each in ("auto", "float32"))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(Settings.audio_encoder)
    plain = transformers.AutoModel.from_pretrained(Settings.audio_encoder).get_encoder()
    halved = copy.deepcopy(plain).bfloat16()

    def extracted(batch: list[Path]) -> Tensor:
        samples = [soundfile.read(file, dtype="float32")[0] for file in batch]
        return extractor(samples, sampling_rate=16_000, return_tensors="pt")["input_features"]

    def run(model: Any, features: Tensor) -> Tensor:
        return model(features.to(model.dtype)).last_hidden_state.mean(1)

    for seconds in (1, 5):
        files = inputs.clips(folder, 8, seconds)
        # The peer also encodes up to 30 s of silence, so the reference is ours in float32.
        reference = exact.encode(files).mean()
        yield Row(
            f"Whisper-tiny, {len(files)} clips of {seconds} s",
            lambda files=files: encoder.encode(files).mean(),
            {"transformers": partial(in_batches, partial(run, plain), extracted, files)},
            lambda results, reference=reference: worst_cosine("exact")(
                {OURS: results[OURS], "exact": reference}
            ),
            _if_native(
                encoder,
                {"transformers, bfloat16": partial(in_batches, partial(run, halved), extracted, files)},
            ),
        )


def _if_native(encoder: Any, tuned: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    """Where bfloat16 is emulated, a peer's default is already its best."""
    return tuned if encoder.model.dtype == torch.bfloat16 else {}
