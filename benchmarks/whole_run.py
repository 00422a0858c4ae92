"""One SGHMC chain on Pets, from files to test scores: ours against the usual recipe.

Both have the same backbone, prior, probe for a head, steps, schedule, temperature and samples.
The usual one runs in float32 with PIL transforms and autograd through the prior. It diverges
unless a constant is added to the variances, so it gets the ε of our damping.
"""

import copy
import time
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import transforms

from bayes_transfer import Classifier, GaussianPrior, uncertainty
from bayes_transfer.bayes import probe
from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.experiments.records import Variant
from bayes_transfer.experiments.study import Study
from bayes_transfer.methods.full_network import METHODS
from bayes_transfer.methods.problem import Problem
from bayes_transfer.methods.reading import DataSplits
from bayes_transfer.models.state import fitted_state
from bayes_transfer.sampling.step import DAMPING_PER_LR
from bayes_transfer.tasks.classes import CLASSES
from bayes_transfer.training.settings import Recipe
from benchmarks.common import as_distribution, flatten, noisy_sgd_step

BICUBIC = transforms.InterpolationMode.BICUBIC


def _outputs(
    net: nn.Module, images: ImageDataset, view: transforms.Compose, device: torch.device
) -> Tensor:
    batches = (images.pictures[i : i + 32] for i in range(0, len(images), 32))
    with torch.no_grad():
        return torch.cat(
            [net(torch.stack([view(p.open()) for p in some]).to(device)).cpu() for some in batches]
        )


def _usual(
    study: Study, train: ImageDataset, prior: GaussianPrior, recipe: Recipe, precision: float
) -> dict[str, float]:
    size, n, lr, device = recipe.image_size, len(train), recipe.lr[0], study.hardware.device
    finish = [
        transforms.ToTensor(),
        transforms.Normalize(study.backbone.spec.mean, study.backbone.spec.std),
    ]
    view = transforms.Compose(
        [
            transforms.Resize(round(size / (recipe.test_crop or 1)), BICUBIC),
            transforms.CenterCrop(size),
            *finish,
        ]
    )
    crop = transforms.RandomResizedCrop(size, (recipe.crop_area, 1), interpolation=BICUBIC)
    augment = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *finish])
    body = copy.deepcopy(study.backbone.module).to(device)
    head = probe.fit_head(
        _outputs(body, train, view, device), train.strata, len(train.classes), precision
    )
    net, weights = nn.Sequential(body, head).to(device).eval(), dict(body.named_parameters())
    gaussian = as_distribution(prior, device, jitter=DAMPING_PER_LR * lr / n)
    peaks = lr, lr * recipe.head_lr_factor
    groups: list[dict[str, Any]] = [
        {"params": body.parameters()},
        {"params": head.parameters(), "weight_decay": precision / n},
    ]
    sgd, schedule, probs = torch.optim.SGD(groups, lr, recipe.momentum), recipe.plan(True), []
    torch.manual_seed(0)
    order = torch.cat([torch.randperm(n) for _ in range(recipe.steps)]).split(recipe.batch_size)
    for step, rows in zip(range(recipe.steps), order, strict=False):
        for group, peak in zip(sgd.param_groups, peaks, strict=True):
            group["lr"] = peak * schedule.rate(step)
        pixels = torch.stack([augment(train.pictures[i].open()) for i in rows.tolist()])
        loss = F.cross_entropy(
            net(pixels.to(device)), torch.from_numpy(train.strata)[rows].to(device)
        )
        sgd.zero_grad()
        (loss - gaussian.log_prob(flatten(weights)) / n).backward()
        noisy_sgd_step(sgd, n, recipe.temperature[0] * schedule.noisy(step))
        if step in schedule.sample_steps:
            probs.append(_outputs(net, study.test, view, device).softmax(1))
    return uncertainty.scores(torch.stack(probs).mean(0).numpy(), study.test.strata)


def pets() -> dict[str, float]:
    study = Study("classification", "pets", out="outputs/bench")
    train = study.training(185, 0)[0]
    prior = study.priors.get(Variant("bnn_learned"), train)
    assert isinstance(prior, GaussianPrior)
    prior, recipe = prior.rescale(1e-4 / prior.mean_variance), replace(study.recipe, lr=(0.001,))
    start = time.perf_counter()
    method = replace(METHODS["bnn_learned_single"], scale=(1.0,))
    problem = Problem(DataSplits(CLASSES, train), study.backbone, asdict(recipe))
    model = Classifier(fitted_state(method, problem, prior))
    ours, middle = model.evaluate(study.test), time.perf_counter()
    usual = _usual(study, train, prior, recipe, model.record["chosen"]["head_precision"] or 0)
    times = {"ours, s": middle - start, "usual, s": time.perf_counter() - middle}
    scores = {
        f"{side}, {key}": found[key]
        for key in ("error", "nll")
        for side, found in (("ours", ours), ("usual", usual))
    }
    return times | {"usual / ours": times["usual, s"] / times["ours, s"]} | scores
