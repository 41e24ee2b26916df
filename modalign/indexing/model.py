"""All that an index asks of its model: how it is named and found again, embeddings, and scoring rules."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modalign.encoders import check_readable
from modalign.encoders.bare_bert import bare_bert_for
from modalign.errors import ModalignError
from modalign.indexing.store import ArrayName, Columns, ModelLink, follow_link, link_to
from modalign.models.folder import fingerprint, load
from modalign.models.model import Model, RetrievalModel
from modalign.models.rerankers import MEDIA_TOKENS, WIDTH
from modalign.models.scoring import available_rules, correction, head_scores, resolve_rule
from modalign.models.spec import Rule

DEFAULT_MODEL = "google/siglip2-base-patch16-224"

ModelSource = Model | str | Path


def open_model(source: ModelSource, precision: str, device: str) -> RetrievalModel:
    model = source if isinstance(source, Model) else load(source, precision=precision, device=device)
    if not isinstance(model, RetrievalModel):
        raise ModalignError(RetrievalModel.when_missing)
    return model


def link_model(model: RetrievalModel, source: ModelSource, index: Path) -> ModelLink:
    if model.folder is None and not _is_zero_shot(model):
        raise ModalignError("This model is not saved, so an index could not find it again.")
    name = str((model.folder or model.spec.encoders["text"].name) if isinstance(source, Model) else source)
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on "~draft")
    location = link_to(folder, index) if folder.is_dir() else name
    return ModelLink(location, not folder.is_dir(), fingerprint(model), _encoder_options(model))


def locate_model(link: ModelLink, index: Path) -> str | Path:
    if link.on_hub:
        return link.name
    folder = follow_link(link.name, index)
    if not folder.is_dir():
        raise ModalignError(
            f"The model of {index} is no longer at {folder}. "
            "Say where it is: `search --model MODEL`, or `index MODEL FOLDER`."
        )
    return folder


def match_index(model: RetrievalModel, link: ModelLink, index: Path, remedy: str) -> RetrievalModel:
    """`model` as it made the index, so that queries and new files are encoded as the old ones were."""
    if link.fingerprint != fingerprint(model):
        origin = link.name if link.on_hub else follow_link(link.name, index)
        raise ModalignError(f"{index} was made by another model: the one that was then at {origin}. {remedy}")
    if not _is_zero_shot(model) or _encoder_options(model) == link.encoder_options:
        return model
    name, device = model.spec.encoders["text"].name, str(model.device)
    return load(name, precision=model.precision, device=device, encoder_options=link.encoder_options)


def _is_zero_shot(model: RetrievalModel) -> bool:
    return model.spec.fusion == "zero-shot"


def _encoder_options(model: RetrievalModel) -> dict[str, dict[str, Any]]:
    if not _is_zero_shot(model):
        return {}
    options = {modality: dict(spec.options) for modality, spec in model.spec.encoders.items() if spec.options}
    if "image" in model.spec.encoders:
        options.setdefault("image", {}).setdefault("crop", False)  # Spelled out, in case the default changes.
    return options


def columns_of(model: RetrievalModel) -> Columns:
    """The arrays that the model's rules need."""
    columns: Columns = {"embeddings": np.dtype(("<f4", (model.spec.embedding_dim,)))}
    if "corrected" in available_rules(model):
        columns["corrections"] = np.dtype("<f4")
    if "reranked" in available_rules(model):
        columns["tokens"] = np.dtype(("<f2", (MEDIA_TOKENS, WIDTH)))
    return columns


def embed_files(model: RetrievalModel, modality: str, files: Sequence[Path]) -> dict[ArrayName, np.ndarray]:
    """The files' rows, for each of `columns_of(model)`."""
    columns = columns_of(model)
    vectors, tokens = model.embed({modality: files}, "tokens" in columns)
    rows: dict[ArrayName, np.ndarray] = {"embeddings": vectors.numpy()}
    if "corrections" in columns:
        rows["corrections"] = correction(model, vectors, "text").numpy()
    if "tokens" in columns:
        rows["tokens"] = torch.stack(tokens).half().numpy()
    return rows


def rule_for(model: RetrievalModel, modality: str, rule: str | None) -> Rule:
    if modality == "text":
        return resolve_rule(model, rule)
    if rule not in (None, "cosine"):
        raise ModalignError(f"A picture or sound as the query is scored by cosine, not by the rule {rule!r}.")
    return "cosine"


def embed_queries(
    model: RetrievalModel, modality: str, queries: Sequence[Any], rule: Rule
) -> tuple[np.ndarray, list[Tensor]]:
    """Their embeddings and, for the re-ranker, each one's tokens."""
    bare = None
    if modality == "text" and len(queries) == 1 and "text" not in model.towers and model.device.type == "cpu":
        bare = bare_bert_for(model.spec.encoders["text"], queries[0], model.precision)
    for query in queries if modality == "text" and not bare else ():
        check_readable(model.encoder("text"), query, "the query")
    vectors, tokens = model.embed({modality: queries}, rule == "reranked", bare)
    return vectors.numpy(), tokens


def rerank(
    model: RetrievalModel, scores: np.ndarray, shortlist_tokens: np.ndarray, query_tokens: Tensor
) -> np.ndarray:
    """New scores for rows that come best first, and of which the first `RERANK_DEPTH` bring their tokens."""
    head = head_scores(model, [query_tokens], shortlist_tokens, torch.arange(len(shortlist_tokens))[None])[0]
    bonus = model.spec.scoring.rerank_weight * head.numpy()
    # Rows past the shortlist get its least bonus, which keeps them behind it and in their order.
    return scores + np.pad(bonus, (0, len(scores) - len(bonus)), mode="minimum")
