"""A fit or a prior that signals itself at a chosen step, as a scheduler or a crash would."""

import os
import signal
from contextlib import contextmanager
from unittest.mock import patch

import torch
from helpers import TinyNet, states

import bayes_transfer as bt
from bayes_transfer.data.loader import Batches

FIT = {"image_size": 16, "steps": 8, "batch_size": 8, "device": "cpu", "lr": [0.001, 0.003]}
LEARN = {"image_size": 16, "batch_size": 4, "burn_in": 2, "cycles": 4, "cycle_steps": 3}
LEARN |= {"head_steps": 4, "fisher_batches": 18, "device": "cpu"}
FITS = {
    "grid": {"scale": [1e-4, 1e-2], "batchnorm": "train"},
    "elbo": {"scale": "elbo"},
    "marglik": {"scale": "marglik_per_layer"},
}
PRIORS = {"swag": {"objective": "simclr", "batchnorm": "refresh"}, "laplace": {"method": "laplace"}}


def run(case, photos, out, **changes):
    """Every tensor of the result."""
    net = TinyNet()
    net.bn.running_var[2], net.conv.weight.data[2] = 1e-45, 0
    if case in PRIORS:
        prior = bt.learn_prior(net, photos, out=out, **LEARN | PRIORS[case] | changes)
        return [dict(part) for part in (prior.mean, prior.variance, prior.factor, prior.buffers)]
    fine_tuning = {k: v for k, v in FIT.items() if k != "lr"} | {"method": "finetune", "steps": 36}
    settings = FIT | FITS[case] if case in FITS else fine_tuning
    return states(bt.fit(photos, backbone=net, out=out, **settings | changes))


def assert_same(found, wanted):
    if isinstance(wanted[0], bytes):
        assert found == wanted
    else:
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@contextmanager
def counting(act=lambda count: None):
    """Counts the batches that are made, and calls `act` before each."""
    made, real = [], Batches.__getitem__

    def make(self, step):
        made.append(step)
        act(len(made))
        return real(self, step)

    with patch.object(Batches, "__getitem__", make):
        yield made


def live(case, photos, out, name, step, every):
    def act(count):
        if count == step:
            os.kill(os.getpid(), signal.Signals[name])

    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with counting(act):
        run(case, photos, out, checkpoint_every=every)
    os._exit(0)


def lives(case, photos, out, ends):
    """Each life's exit status. They are forked, because importing takes longer than the work."""
    torch.set_num_threads(1)
    run(case, photos, None)  # loads the libraries and kernels once, before the forks
    return [live(case, photos, out, *end) for end in ends]
