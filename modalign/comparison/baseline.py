"""The `--baseline` row: a ready model, scored on the same test items with no training."""

from itertools import batched
from typing import Any

import torch

from modalign.comparison.results import Run, measure_costs
from modalign.datasets import load_audio
from modalign.encoders import check_readable
from modalign.encoders.hub import Checkpoint, quiet_transformers
from modalign.errors import ModalignError
from modalign.features.dataset import FeatureDataset
from modalign.models.folder import load
from modalign.models.model import RetrievalModel
from modalign.progress import progress
from modalign.training.experiment import Experiment
from modalign.training.run import unseen_by
from modalign.training.scores import score, written_scores
from modalign.training.trial import Trial

CLIPS_PER_BATCH = 8


def open_baseline(experiment: Experiment) -> Retriever | Recogniser:
    if not experiment.language:
        return Retriever(experiment)
    if experiment.language.task == "transcript":
        return Recogniser(experiment)
    raise ModalignError(
        "A baseline is scored for retrieval and for transcripts, but not for captions or answers."
    )


class Retriever:
    """An aligned pair such as SigLIP, or a model of ours that has not seen the test items."""

    def __init__(self, experiment: Experiment) -> None:
        settings, pairs = experiment.settings, experiment.pairs
        self.model = load(str(settings.baseline), precision=settings.precision, device=str(experiment.device))
        self.is_zero_shot = self.model.spec.fusion == "zero-shot"
        if not isinstance(self.model, RetrievalModel) or set(self.model.spec.media) != set(pairs.modalities):
            raise ModalignError(
                f"The baseline must embed what the data has, which is {' and '.join(pairs.modalities)}, "
                f"but {settings.baseline} is {self.model}."
            )
        tested = pairs.items if "test" in pairs.carved else pairs.split("test")
        if seen := len(tested) - len(unseen_by(self.model.folder, tested, ("train", "val"))):
            raise ModalignError(
                f"The baseline {settings.baseline} has seen {seen:,} items that may be tested."
            )
        self.model.load_towers()
        check_readable(self.model.encoder("text"), experiment.captions, "the captions")

    def run(self, experiment: Experiment) -> Run:
        test = FeatureDataset.encode(
            experiment.pairs.split("test"), dict(self.model.towers), self.model.device
        )
        return Run(_untrained(self.model), test, score(self.model, test), measure_costs(self.model, test))


class Recogniser:
    """A speech model with a decoder of its own, such as Whisper."""

    is_zero_shot = True

    def __init__(self, experiment: Experiment) -> None:
        from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

        checkpoint = Checkpoint(str(experiment.settings.baseline))
        self.processor = checkpoint.load(AutoProcessor)
        self.model = checkpoint.model(AutoModelForSpeechSeq2Seq, torch.float32).to(experiment.device)

    @torch.no_grad()
    def run(self, experiment: Experiment) -> Run:
        assert experiment.language is not None
        test, rate = experiment.dataset("test"), self.processor.feature_extractor.sampling_rate
        transcripts: list[str] = []
        with progress("Transcribing with the baseline", len(test)) as advance, quiet_transformers():
            for items in batched(test.items, CLIPS_PER_BATCH, strict=False):
                clips = [load_audio(item.media["audio"], rate).numpy() for item in items]
                inputs = self.processor(
                    clips, sampling_rate=rate, return_tensors="pt", return_attention_mask=True
                )
                ids = self.model.generate(
                    **inputs.to(experiment.device), max_new_tokens=2 * experiment.language.max_new_tokens
                )
                transcripts += self.processor.batch_decode(ids, skip_special_tokens=True)
                advance(len(clips))
        costs = {"parameters": 0, "tokens_in": 0, "tokens": 0, "inference_ms": 0.0, "inference_mflops": 0.0}
        return Run(_untrained(None), test, written_scores(test, {"audio": transcripts}), costs)


def _untrained(model: Any) -> Trial:
    return Trial(model, {"seed": 0, "seconds": 0.0, "curve": []})
