"""A classifier's test scores, with the checks of its calibration."""

from collections.abc import Callable
from typing import Any

import numpy as np

import bayes_transfer as bt
from bayes_transfer import uncertainty
from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.utils.random import generator
from benchmarks.domains import Sample


def ece_if_calibrated(confidence: uncertainty.Array) -> float:
    """The mean ECE when each answer is right with just its stated probability."""
    outcomes = generator("calibrated").random((200, len(confidence))) < confidence
    return float(np.mean([uncertainty.ece(uncertainty.bin_sums(confidence, o)) for o in outcomes]))


def tested(model: bt.Classifier, test: ImageDataset, seconds: float) -> dict[str, Any]:
    found, labels = model.predict(test), test.with_classes(model.classes).strata
    scores: dict[str, Any] = uncertainty.scores(found.probs, labels)
    scores["ece_if_calibrated"] = ece_if_calibrated(found.probs.max(1))
    if found._calibration.truth_probs:
        pairs = zip(labels, found.sets(0.9), strict=True)
        scores["coverage_90"] = np.mean([model.classes[label] in names for label, names in pairs])
    return scores | {"seconds": seconds, "chosen": model.record["chosen"]}


def temperature_scaled(
    probs: Callable[[ImageDataset], uncertainty.Array], images: Sample
) -> dict[str, Any]:
    """Test scores, at the spare images' softmax temperature. Only `spare_nll` may choose."""
    held, labels = probs(images.spare), images.spare.strata
    temperature = uncertainty.fit_temperature(held, labels)
    found = {"spare_nll": uncertainty.nll(uncertainty.tempered(held, temperature), labels)}
    return found | uncertainty.scores(
        uncertainty.tempered(probs(images.test), temperature), images.test.strata
    )
