"""Raw files to embeddings."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

from modalign.encoders import Tokens, load_encoder
from modalign.encoders.batching import batch_runner, length_buckets, restore_order
from modalign.settings import Settings
from scripts.benchmark import inputs
from scripts.benchmark.inputs import Setup
from scripts.benchmark.runtimes import CALIBRATION_ITEMS, Runtime, by_exported_graph, by_torch
from scripts.benchmark.timing import OURS, Row

# Those that move a score by more than a default may, as scripts/measure_precision.py shows.
TOO_INEXACT = {"image": ("OpenVINO, int8",), "text": ("OpenVINO, int8", "ONNX Runtime, int8")}
OUR_INT8 = "modalign, int8=True"
SIDE = 224
BATCH_TOKENS = 1024


class ClassToken(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixel_values=pixels).pooler_output


class MeanToken(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return Tokens(self.model(input_ids=ids, attention_mask=mask).last_hidden_state, mask.bool()).mean()


def in_batches(run: Callable[[Any], Tensor], batches: Sequence[Any]) -> Tensor:
    """Peers get our own way with threads: each prepares and runs a batch."""
    with batch_runner(run, concurrent=True) as run_all:
        return torch.cat(run_all(batches))


def encoding_row(
    work: str, modality: str, ours: Callable[[], Tensor], peers: dict[str, Any], exact: Tensor
) -> Row:
    """A peer that returns None has random weights."""

    def worst_cosine(result: Any) -> float:
        return F.cosine_similarity(torch.as_tensor(result).float().cpu(), exact.cpu()).min().item()

    def quality(results: dict[str, Any]) -> str:
        worst = (f"{name} {worst_cosine(each):.4f}" for name, each in results.items() if each is not None)
        return f"worst cosine with float32: {'; '.join(worst)}"

    return Row(work, ours, peers, quality, (*TOO_INEXACT[modality], OUR_INT8))


def pictures(setup: Setup) -> Iterator[Row]:
    name, scale = setup.image_encoder, setup.scale
    encoder = load_encoder(name, device=setup.device)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    plain = ClassToken(transformers.AutoModel.from_pretrained(name, dtype=torch.float32))
    example = torch.zeros(4 * scale, 3, SIDE, SIDE)
    compiled, eager = by_torch(plain, setup, compiled=True), by_torch(plain, setup)
    compiled(example)
    by_timm = by_torch(timm.create_model("vit_small_patch14_dinov2", img_size=SIDE, num_classes=0), setup)
    runtimes = {"transformers": eager, "timm": by_timm}
    if setup.device.type == "cpu":
        sample = [
            encoder.prepare(item.media["image"].open()) for item in setup.pairs.items[:CALIBRATION_ITEMS]
        ]
        runtimes |= by_exported_graph(plain, [torch.stack(sample)], setup.folder, setup.dtype)
    settings = [("transformers, compiled", compiled, 4), *((each, run, 4) for each, run in runtimes.items())]
    settings += [(each, runtimes[each], 1) for each in ("timm", "OpenVINO") if each in runtimes]

    def opened(file: Path) -> Image.Image:
        picture = Image.open(file)
        picture.draft("RGB", (2 * SIDE, 2 * SIDE))
        return picture.resize((SIDE, SIDE), processor.resample)

    def pixels(batch: list[Path]) -> Tensor:
        steps = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
        return processor(list(map(opened, batch)), **steps)["pixel_values"]

    def in_threads(run: Runtime, size: int, files: list[Path]) -> Tensor | None:
        batches = [files[start : start + size] for start in range(0, len(files), size)]
        embeddings = in_batches(lambda batch: run(pixels(batch)), batches)
        return None if run is by_timm else embeddings

    def peers(files: list[Path]) -> dict[str, Callable[[], Tensor | None]]:
        found = {
            f"{each}, batches of {n * scale}": partial(in_threads, run, n * scale, files)
            for each, run, n in settings
        }
        if setup.device.type == "cpu":
            return found | {OUR_INT8: lambda: in_int8.encode(files).values[:, 0]}
        workers = {"num_workers": torch.get_num_threads(), "persistent_workers": True, "pin_memory": True}
        loader = DataLoader(files, len(example), collate_fn=pixels, **workers)
        return found | {
            "transformers, compiled, with a DataLoader": lambda: torch.cat(list(map(compiled, loader)))
        }

    exact = load_encoder(name, precision="float32", device=setup.device)
    in_int8 = load_encoder(name, int8=True)
    for label, size, distinct, repeats in (
        ("224 px", (SIDE, SIDE), 48, 1),
        ("12-megapixel", (4000, 3000), 8, 4),
    ):
        files = inputs.jpegs(setup.pairs.items[-distinct:], setup.folder, size)
        reference = exact.encode(files).values[:, 0].repeat(repeats * scale, 1)
        files *= repeats * scale
        yield encoding_row(
            f"DINOv2-small, {len(files)} {label} JPEGs",
            "image",
            lambda files=files: encoder.encode(files).values[:, 0].cpu(),
            peers(files),
            reference,
        )


def texts(setup: Setup) -> Iterator[Row]:
    from sentence_transformers import SentenceTransformer

    name, scale = setup.text_encoder, setup.scale
    encoder, exact = (load_encoder(name, precision=each, device=setup.device) for each in ("auto", "float32"))
    library = SentenceTransformer(name, device=str(setup.device)).to(setup.dtype)
    plain = MeanToken(transformers.AutoModel.from_pretrained(name))
    if setup.device.type == "cpu":
        sample = [encoder.prepare(item.captions[0]) for item in setup.pairs.items[:CALIBRATION_ITEMS]]
        ids, mask = Tokens.pad(sample)
        runtimes = by_exported_graph(plain, [ids, mask.long()], setup.folder, setup.dtype)
    else:
        runtimes = {}

    def by_length(run: Runtime, given: list[str]) -> Tensor:
        rows = list(map(torch.tensor, library.tokenizer(given, truncation=True)["input_ids"]))
        buckets = length_buckets(list(map(len, rows)), BATCH_TOKENS)
        padded = [Tokens.pad([rows[member] for member in members]) for members in buckets]
        results = in_batches(lambda batch: run(batch.values, batch.mask.long()), padded)
        return torch.stack(restore_order(zip(buckets, results.split(list(map(len, buckets))), strict=True)))

    for label, count, most_joined in (("short", 2000, 1), ("mixed-length", 400, 8)):
        given = inputs.captions(setup.pairs.items, count * scale, most_joined)
        peers = {
            f"{each}, sorted by length": partial(by_length, run, given) for each, run in runtimes.items()
        }
        for size in (16 * scale, 64 * scale):
            peers[f"sentence-transformers, batches of {size}"] = partial(
                library.encode, given, batch_size=size
            )
        if setup.device.type == "cpu":
            peers[OUR_INT8] = partial(load_encoder(name, int8=True).sentence_embedding, given)
        yield encoding_row(
            f"MiniLM, {len(given)} {label} captions",
            "text",
            lambda given=given: encoder.sentence_embedding(given).cpu(),
            peers,
            exact.sentence_embedding(given),
        )


def sounds(setup: Setup) -> Iterator[Row]:
    encoder, exact = (load_encoder(Settings.audio_encoder, precision=each) for each in ("auto", "float32"))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(Settings.audio_encoder)
    plain = transformers.AutoModel.from_pretrained(Settings.audio_encoder, dtype=setup.dtype).get_encoder()

    @torch.inference_mode()
    def embed(file: Path) -> Tensor:
        features = extractor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt")
        return plain(features["input_features"].to(setup.dtype)).last_hidden_state.mean(1)

    files = inputs.clips(setup.folder, 16, seconds=5)
    # The peer also encodes 25 s of silence, so the reference is ours in float32.
    reference = exact.encode(files).mean()
    yield Row(
        f"Whisper-tiny, {len(files)} clips of 5 s",
        lambda: encoder.encode(files).mean(),
        {"transformers": partial(in_batches, embed, files)},
        lambda results: (
            f"worst cosine with float32 {F.cosine_similarity(results[OURS], reference).min():.4f}"
        ),
    )
