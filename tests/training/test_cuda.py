import pytest
import torch
from torch.testing import assert_close

import modalign
from tests.training.experiments import before_stage, experiment_for, frozen_towers, one_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_a_step_on_the_gpu_equals_one_on_the_cpu(quick):
    steps = []
    for device in ("cpu", "cuda"):
        steps.append(one_step(*before_stage(experiment_for(quick, device=device)), torch.arange(32)))
    assert_close(*steps, atol=1e-4, rtol=1e-3, check_device=False)


def test_features_stay_on_the_gpu_only_when_they_fit(quick, monkeypatch):
    resident = experiment_for(quick, **frozen_towers()).dataset("train").features["audio"]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 1))
    streamed = experiment_for(quick, **frozen_towers()).dataset("train").features["audio"]
    assert resident.table.is_cuda and streamed.table.is_cpu
    assert_close(
        *(
            tuple(features.take(torch.tensor([5, 1]), torch.device("cuda")))
            for features in (resident, streamed)
        )
    )


@pytest.mark.parametrize("objective", ["retrieval", "caption"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_model_trained_in_mixed_precision_runs_on_the_cpu(quick, scenes, tmp_path, objective, frozen):
    settings = {**quick, **(frozen_towers() if frozen else {}), "precision": "auto", "rerank": True}
    model = modalign.train(**settings, objective=objective, out=tmp_path / "model")
    assert model.device.type == "cuda"
    pictures = sorted(scenes.rglob("*.png"))[:4]
    loaded = [modalign.load(model.folder, device=device, precision="float32") for device in ("cpu", "cuda")]
    assert_close(*(each.tokens(image=pictures).values.cpu() for each in loaded), atol=2e-2, rtol=2e-2)
