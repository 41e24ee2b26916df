"""Print how far each number format moves a trained model's score from float32's.

A format may be a default if mean recall moves by 0.3 at most, and CIDEr-D by 1, on two data sets.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.ao.quantization import quantize_dynamic

import modalign
from modalign.datasets import load_pairs
from modalign.encoders import Tokens, load_encoder
from modalign.encoders.hub import Checkpoint
from modalign.exporting.llava import merged_decoder
from modalign.features.dataset import FeatureDataset
from modalign.language import LanguageModel
from modalign.models.spec import LANGUAGE_TOWER
from modalign.training.scores import score, write_captions, written_scores
from scripts.benchmark.runtimes import CALIBRATION_ITEMS, by_exported_graph

FORMATS = ("bfloat16", "int8", "half-weights", "encoder-peers", "language-peer")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="For pictures: a retrieval or caption model, or an aligned pair.")
parser.add_argument("--data", required=True)
parser.add_argument("--caption-column")
parser.add_argument("--split", default="val")
parser.add_argument("--only", nargs="+", choices=FORMATS, default=FORMATS, help="The peers' are their int8.")
arguments = parser.parse_args()

torch.set_grad_enabled(False)
pairs = load_pairs(arguments.data, caption_column=arguments.caption_column)
open_model = partial(modalign.load, arguments.model, device="cpu")


class LastHiddenState(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (self.model(inputs) if mask is None else self.model(inputs, mask)).last_hidden_state


def figure(model: Any) -> float:
    encoders = {modality: model.encoder(modality) for modality in model.spec.encoders}
    dataset = FeatureDataset.encode(pairs.split(arguments.split), encoders, model.device)
    if not model.spec.language:
        return score(model, dataset).figures["mean_recall"]
    captions = write_captions(model, dataset, dataset.members("image"), "image", None)
    return written_scores(dataset, {"image": captions}).figures["cider"]


def in_int8() -> Any:
    """As on a processor without bfloat16: int8 encoders, and all else in float32."""
    model = open_model(precision="float32")
    for modality, spec in model.spec.encoders.items():
        model.towers[modality] = load_encoder(spec.name, modality, **spec.options | {"int8": True})
    return model


def with_peers(modality: str) -> Iterator[tuple[str, Any]]:
    model = open_model(precision="float32")
    encoder = model.encoder(modality)
    items = pairs.split("train")[:CALIBRATION_ITEMS]
    raws = [item.captions[0] if modality == "text" else item.media[modality].open() for item in items]
    ids, mask = Tokens.pad(list(map(encoder.prepare, raws)))
    sample = [ids, mask.long()] if modality == "text" else [ids]
    with tempfile.TemporaryDirectory() as folder:
        runtimes = by_exported_graph(LastHiddenState(encoder.model), sample, Path(folder), torch.float32)
    encoder.cache_identity = lambda: None
    for name, run in runtimes.items():
        if "int8" in name:
            encoder.hidden_states = lambda run=run, **inputs: [run(*inputs.values())]
            yield f"{modality} by {name}", model


def with_language_model(half_weights: bool = False, peer_int8: bool = False) -> Any:
    """From transformers' own layers with the adapters merged: torch quantizes no subclass of `Linear`."""
    model = open_model(precision="float32")
    ours, settings = model.language_model, model.language.settings
    plain = merged_decoder(model, Checkpoint(settings["name"], settings["revision"]))
    if peer_int8:
        plain = quantize_dynamic(plain, {torch.nn.Linear}, torch.qint8)
    model.towers[LANGUAGE_TOWER] = LanguageModel(
        plain.requires_grad_(False),
        ours.tokenizer.backend,
        settings | {"lora_rank": 0},
        embedding_scale=ours.embedding_scale,
        trainable=False,
        half_weights=half_weights,
    )
    return model


def variants() -> Iterator[tuple[str, Any]]:
    spec = open_model().spec
    if "bfloat16" in arguments.only:
        yield "bfloat16", open_model(precision="bfloat16")
    if "int8" in arguments.only:
        yield "int8", in_int8()
    if "encoder-peers" in arguments.only:
        for modality in spec.encoders:
            yield from with_peers(modality)
    if "half-weights" in arguments.only and spec.language:
        yield "the language model's weights in float16", with_language_model(half_weights=True)
    if "language-peer" in arguments.only and spec.language:
        yield "the language model in torch's dynamic int8", with_language_model(peer_int8=True)


exact = figure(open_model(precision="float32"))
print(f"{arguments.model}; {pairs.name}; float32; {exact:.2f}", flush=True)
for name, model in variants():
    print(f"{arguments.model}; {pairs.name}; {name}; {figure(model) - exact:+.2f}", flush=True)
