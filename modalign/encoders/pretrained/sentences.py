"""What a sentence-transformers checkpoint declares beyond its transformer: pooling, dense layers, prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from modalign.encoders.hub import Checkpoint, hash_folder
from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.progress import note

# In the order in which that library concatenates them, each with its flag in older checkpoints.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class SentenceHead(nn.Module):
    """Pools tokens, leaving out the first `skipped`, and puts the result through `layers`."""

    def __init__(
        self,
        modes: Sequence[str] = ("mean",),
        skipped: int = 0,
        layers: Sequence[nn.Module] = (),
        files: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.modes, self.skipped = list(modes), skipped
        # The last normalisation waits for `embedding`, so that the first token is on the others' scale.
        self.normalises = bool(layers) and isinstance(layers[-1], Normalise)
        self.layers = nn.Sequential(*(layers[:-1] if self.normalises else layers))
        self.leads = self.modes not in (["mean"], ["cls"]) or bool(skipped or self.layers)
        self.identity = [*self.modes, skipped, *files] if self.leads else None

    @classmethod
    def of(cls, checkpoint: Checkpoint, prompt_tokens: int) -> Self:
        modes, skipped, files = ["mean"], 0, []
        layers: list[nn.Module] = []
        for module in checkpoint.settings("modules.json"):
            kind, path = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling" and not layers:
                config = json.loads(checkpoint.file(f"{path}/config.json").read_bytes())
                modes = _pooling_modes(config)
                skipped = 0 if config.get("include_prompt", True) else prompt_tokens
            elif kind in ("Dense", "LayerNorm"):
                layers.append(
                    _load_layer(
                        kind,
                        *(checkpoint.file(f"{path}/{name}") for name in ("config.json", "model.safetensors")),
                    )
                )
                files.append(hash_folder(checkpoint.folder / path, ["config.json", "model.safetensors"]))
            elif kind == "Normalize":
                layers.append(Normalise())
            elif kind not in ("Transformer", "Dropout"):
                raise ModalignError(
                    f"{checkpoint.name} has a sentence-transformers module that modalign cannot follow: "
                    f"{kind}. The encoder option sentence_modules=False reads its bare transformer."
                )
        return cls(modes, skipped, layers, files)

    def forward(self, tokens: Tokens) -> Tokens:
        """Unless the embedding is the mean or the first token, put it first. The words take its path too."""
        if not self.leads:
            return tokens
        values, mask = tokens
        pooled_mask = mask & (torch.arange(mask.shape[1], device=mask.device) >= self.skipped)
        pooled = torch.cat([_pool(mode, values, pooled_mask) for mode in self.modes], -1)
        joined = Tokens.join(
            [Tokens.unmasked(pooled[:, None]), Tokens(values.repeat(1, 1, len(self.modes)), mask)]
        )
        return joined.with_values(self.layers(joined.values))

    def embedding(self, tokens: Tokens) -> Tensor:
        """What `forward` gave -> [B, D]."""
        pooled = tokens.values[:, 0].clone() if self.leads or self.modes == ["cls"] else tokens.mean()
        return F.normalize(pooled, dim=-1) if self.normalises else pooled


class Normalise(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return F.normalize(values, dim=-1)


def _pool(mode: str, values: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return values.masked_fill(~mask[..., None], torch.finfo(values.dtype).min).amax(1) * mask.any(
            1, keepdim=True
        )
    seen, count = mask.long().cumsum(1), mask.sum(1, keepdim=True)
    places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    weights = mask.float() * {"cls": seen == 1, "lasttoken": seen == count, "weightedmean": places}.get(
        mode, mask
    )
    total = weights.sum(1, keepdim=True).clamp(min=1)
    return (weights[:, None] @ values)[:, 0] / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    modes = [named] if isinstance(named, str) else named or ["mean"]
    if unknown := set(modes) - set(POOLING_FLAGS):
        raise ValueError(f"unknown pooling {sorted(unknown)}")
    return modes


def _load_layer(kind: str, config_file: Path, weights_file: Path) -> nn.Module:
    config, weights = json.loads(config_file.read_bytes()), load_file(weights_file)
    if kind == "LayerNorm":
        norm = nn.LayerNorm(len(weights["norm.weight"]), device="meta")
        nn.ModuleDict({"norm": norm}).load_state_dict(weights, assign=True)
        return norm.float()
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    sides = {config.get(f"module_{side}_name") or "sentence_embedding" for side in ("input", "output")}
    if activation not in ACTIVATIONS or config.get("use_residual") or sides != {"sentence_embedding"}:
        raise ValueError(f"its dense layer is not a plain one on the sentence embedding: {config}")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True), device="meta")
    nn.ModuleDict({"linear": linear}).load_state_dict(weights, assign=True)
    return nn.Sequential(linear.float(), getattr(nn, activation)())


def missing_pooling(checkpoint: Checkpoint) -> str | None:
    """Why the pooling file cannot be had. A copy of the top folder alone lacks it, yet gives good tokens."""
    try:
        for module in checkpoint.settings("modules.json"):
            if module["type"].endswith(".Pooling"):
                checkpoint.file(f"{module['path']}/config.json")
    except ModalignError as error:
        note(f"{checkpoint.name} is read as its bare transformer, since its pooling file is not at hand.")
        return str(error)
    return None


def declared_prompt(checkpoint: Checkpoint, name: str | None) -> str:
    """The prompt of that name, or else the default one, if there is any."""
    settings = checkpoint.settings("config_sentence_transformers.json")
    prompts, name = settings.get("prompts") or {}, name or settings.get("default_prompt_name")
    if name is not None and name not in prompts:
        raise ModalignError(
            f"{checkpoint.name} declares no prompt {name!r}, but {sorted(prompts) or 'none'}."
        )
    return prompts.get(name) or ""
