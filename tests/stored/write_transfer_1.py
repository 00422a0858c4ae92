"""Wrote the stored Kronecker prior and posterior of format 1. Do not run it again."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayes_transfer as bt

HERE = Path(__file__).parent

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
x = torch.randn(60, 4)
loader = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 20)
prior = bt.learn_prior(net, loader).rescale(2)
posterior = bt.transfer(net, loader, prior, inference="sghmc", scale=[1, 10], samples=2, epochs=5)
prior.save(HERE / "kronecker-prior-1.safetensors")
posterior.save(HERE / "posterior-1.safetensors")
ones = {name: torch.ones_like(mean) for name, mean in prior.mean.items()}
wanted = {
    "probs": posterior.predict(torch.eye(4)).probs.tolist(),
    "penalties": [float(each.penalty(ones)) for each in (prior, posterior.prior())],
}
(HERE / "transfer-1.json").write_text(json.dumps(wanted) + "\n")
