"""A classifier's test scores, with the checks of its calibration."""

from typing import Any

import numpy as np

import bayes_transfer as bt
from bayes_transfer import uncertainty
from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.utils.random import generator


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
