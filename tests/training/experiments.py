from dataclasses import replace

from modalign.datasets import load_pairs
from modalign.features.dataset import FeatureDataset
from modalign.settings import resolve_settings
from modalign.training import ClosedForm
from modalign.training.experiment import Experiment
from modalign.training.loop import Gradients, Loop
from tests.tiny_checkpoints import tiny_checkpoint


def experiment_for(settings, **changes):
    given = {**settings, **changes}
    data = given.pop("data")
    return Experiment(resolve_settings(**given), load_pairs(data))


def dataset_of(experiment, items):
    return FeatureDataset.encode(items, experiment.encoders, experiment.device)


def before_stage(experiment, fusion="perceiver", name=None, train=None):
    """A new model, once its closed-form stages are solved, and its main stage or the one named."""
    model = experiment.new_model(experiment.spec(fusion, 4), seed=0)
    objective = experiment.objective(experiment, model, replace(experiment.main_recipe(), noise=0.0))
    objective.train = train or objective.train
    for stage in objective.stages():
        if isinstance(stage, ClosedForm):
            Loop(model, 0, 0, None).run(stage)
        elif stage.name == name or (stage.main and not name):
            return model, stage
    return model, None


def one_step(model, stage, items):
    return Gradients(model, stage).compute(items, 0).item(), gradients_of(model.network)


def gradients_of(module):
    return {
        name: weight.grad.clone() for name, weight in module.named_parameters() if weight.grad is not None
    }


def frozen_towers():
    kinds = {"image_encoder": "dinov2", "text_encoder": "bert", "audio_encoder": "whisper"}
    return {setting: str(tiny_checkpoint(kind)) for setting, kind in kinds.items()}


def pictures_of(scenes):
    """The scenes without their sounds, as dicts."""
    return [
        {"image": item.media["image"].open(), "caption": list(item.captions), "split": item.split}
        for item in load_pairs(scenes).items
    ]


def weights_of(folder):
    return {file.name: file.read_bytes() for file in sorted(folder.glob("model*.safetensors"))}


def interrupt_at(monkeypatch, stage, step):
    compute = Gradients.compute

    def interrupted(gradients, items, number):
        if (gradients.stage.name, number) == (stage, step):
            raise KeyboardInterrupt
        return compute(gradients, items, number)

    monkeypatch.setattr(Gradients, "compute", interrupted)
