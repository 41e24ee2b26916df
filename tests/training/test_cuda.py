import pytest
import torch
from torch.testing import assert_close

import modalign
from modalign.training.contrastive import Contrastive
from modalign.training.loop import compute_gradients
from tests.training.benches import bench_for, frozen_towers, gradients_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_a_step_on_the_gpu_equals_one_on_the_cpu(quick):
    steps = []
    for device in ("cpu", "cuda"):
        bench = bench_for(quick, device=device)
        model = bench.new_model(bench.spec("perceiver", 4), seed=0)
        objective = Contrastive(model, bench.corpus("train"), bench.corpus("val"))
        steps.append((compute_gradients(objective, torch.arange(32), 0), gradients_of(objective)))
    assert_close(*steps, atol=1e-4, rtol=1e-3, check_device=False)


def test_features_stay_on_the_gpu_only_when_they_fit(quick, monkeypatch):
    resident = bench_for(quick, **frozen_towers()).corpus("train").features["audio"]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 1))
    streamed = bench_for(quick, **frozen_towers()).corpus("train").features["audio"]
    assert resident.table.is_cuda and streamed.table.is_cpu
    assert_close(
        *(features.take(torch.tensor([5, 1]), torch.device("cuda")) for features in (resident, streamed))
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
