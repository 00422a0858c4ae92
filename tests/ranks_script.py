"""One fit under torchrun. Each rank writes down what it saw and held after every step."""

import json
import os
import sys
from pathlib import Path

import torch
from helpers import TinyNet

import bayes_transfer as bt
from bayes_transfer.training.scales import ScaleLearner
from bayes_transfer.utils.files import digest

photos, folder = map(Path, sys.argv[1:])
seen, real = [], ScaleLearner.loss


def loss(self, net, batch):
    seen.append([len(batch.pixels), digest(batch.pixels), digest(dict(net.named_parameters()))])
    return real(self, net, batch)


ScaleLearner.loss = loss
options = {"image_size": 16, "steps": 8, "batch_size": 8, "device": "cpu", "lr": [0.001, 0.003]}
model = bt.fit(
    photos,
    backbone=TinyNet(),
    scale="marglik",
    temperature=0.01,
    distributed=True,
    out=folder / "model",
    **options,
)

# A loop of the user's own under DDP, where each rank has seeded torch differently.
torch.manual_seed(int(os.environ["RANK"]))
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
optimizer = bt.SGHMC(
    net.module.named_parameters(), bt.GaussianPrior.isotropic(net.module), num_data=5
)
for _ in range(3):
    optimizer.zero_grad()
    net(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()

result = {
    "own": net.module.weight.tolist(),
    "seen": seen,
    "probs": model.predict(photos).probs.tolist(),
}
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(result))
