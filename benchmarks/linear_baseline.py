"""scikit-learn's cross-validated linear models, on the frozen backbone that a fit chose."""

import warnings
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import average_precision_score, mean_absolute_error

from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.data.test_time import Augmentation
from bayes_transfer.methods.features import ImageFeatures
from bayes_transfer.networks import hardware
from bayes_transfer.networks.backbones import open_backbone
from bayes_transfer.networks.extractors import PLAIN, FeatureGroups
from bayes_transfer.networks.heads import Scaling
from bayes_transfer.training.settings import Recipe
from bayes_transfer.uncertainty import Array
from bayes_transfer.utils.checkpoints import RunCache

PENALTIES, FOLDS = np.logspace(-4, 2, 13), 5


def _features(images: ImageDataset, backbone: str, size: int) -> FeatureGroups:
    parts = open_backbone(backbone), Recipe(image_size=size), images, hardware.choose(), RunCache()
    return ImageFeatures(*parts).using([Augmentation(None)]).read(np.arange(len(images)))


def _tag_probs(x: Array, has: Array, new: Array) -> Array:
    if (folds := int(min(has.sum(), (1 - has).sum(), FOLDS))) < 2:
        return np.full(len(new), has.mean())
    model = LogisticRegressionCV(Cs=1 / PENALTIES, cv=folds, scoring="neg_log_loss", max_iter=500)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return np.asarray(model.fit(x, has).predict_proba(new)[:, 1])


def _score(task: str, x: Array, targets: Array, new: Array, truth: Array) -> float:
    if task == "regression":
        return float(mean_absolute_error(truth, RidgeCV(PENALTIES).fit(x, targets).predict(new)))
    probs, occur = np.stack([_tag_probs(x, has, new) for has in targets.T], 1), truth.any(0)
    return float(average_precision_score(truth[:, occur], probs[:, occur]))


def scores(task: str, train: ImageDataset, test: ImageDataset, chosen: Any) -> dict[str, float]:
    """The MAE or the mean average precision, on the last layer and on all the layers."""
    old, new = (_features(each, chosen["backbone"], chosen["image_size"]) for each in (train, test))
    found = {}
    for name, scaling in {
        "last layer": Scaling.of(old, {PLAIN: 1}),
        "all layers": Scaling.even(old),
    }.items():
        span = torch.linalg.svd(scaling(old), full_matrices=False).Vh.T  # it loses nothing
        x, other = ((scaling(each) @ span).double().numpy() for each in (old, new))
        found[name] = _score(task, x, train.targets, other, test.targets)
    return found
