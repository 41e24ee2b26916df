from modalign.training.commands import settings_and_pairs
from modalign.training.workbench import Workbench
from tests.tiny_checkpoints import tiny_checkpoint


def bench_for(settings, **changes):
    given = {**settings, **changes}
    return Workbench(*settings_and_pairs(given.pop("data"), None, given))


def gradients_of(module):
    return {
        name: weight.grad.clone() for name, weight in module.named_parameters() if weight.grad is not None
    }


def frozen_towers():
    kinds = {"image_encoder": "dinov2", "text_encoder": "bert", "audio_encoder": "whisper"}
    return {setting: str(tiny_checkpoint(kind)) for setting, kind in kinds.items()}


def pictures_of(scenes):
    """The scenes without their sounds, as dicts."""
    from modalign.datasets import load_pairs

    return [
        {"image": item.media["image"].open(), "caption": list(item.captions), "split": item.split}
        for item in load_pairs(scenes).items
    ]


def weights_of(folder):
    return {file.name: file.read_bytes() for file in sorted(folder.glob("model*.safetensors"))}
