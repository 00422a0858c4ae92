"""The Kronecker-factored prior, against dense algebra, the exact Fisher and a library."""

import copy
import math

import pytest
import torch
from helpers import TinyNet, colour_images
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import bayes_transfer as bt
from bayes_transfer.cli import main

TINY = 1e-12  # a weight decay that leaves the Fisher alone


def dense(prior, name):
    """One tensor's precision as a matrix, by multiplying each unit vector."""
    zeros = {k: torch.zeros_like(mean) for k, mean in prior.mean.items()}
    units = torch.eye(zeros[name].numel()).to(zeros[name])
    rows = [prior.precision(zeros | {name: unit.view_as(zeros[name])})[name] for unit in units]
    return torch.stack(rows).flatten(1)


def exact_fisher(net, x, name, classes=True):
    weight = net.get_parameter(name)
    jacobian = torch.func.jacrev(lambda w: torch.func.functional_call(net, {name: w}, x))(weight)
    jacobian, probs = jacobian.flatten(2).detach(), net(x).softmax(1).detach()
    hessian = probs.diag_embed() - probs[:, :, None] * probs[:, None]
    return (jacobian.mT @ (hessian @ jacobian if classes else jacobian)).sum(0)


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def correlated(*shape):
    mixing = torch.randn(shape[-1], shape[-1])
    return torch.randn(shape) @ mixing / shape[-1] ** 0.5 + 0.5


def learned(net, x, batches=400, **options):
    options = {"weight_decay": TINY, "fisher_batches": batches, "device": "cpu"} | options
    return bt.learn_prior(net, DataLoader(x, 16), **options)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_where_the_fisher_is_a_kronecker_product_it_is_found():
    net, x = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 2)), correlated(64, 4)
    prior = learned(net, x, 1000, task="regression")
    for name in ("0.weight", "1.weight"):
        assert distance(dense(prior, name), exact_fisher(net, x, name, classes=False)) < 0.1


@pytest.mark.parametrize("method", ["kfac", "laplace"])
def test_a_classifiers_curvature_is_near_the_exact_fisher(method):
    layers = [nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(48, 4), nn.Tanh()]
    net, x = nn.Sequential(*layers, nn.Linear(4, 3)), correlated(64, 2, 4, 4) / 2
    prior = learned(net, x, method=method)
    for name in prior.mean:
        found, exact = dense(prior, name), exact_fisher(net, x, name)
        assert float(found.trace() / exact.trace()) == pytest.approx(1, abs=0.15)
        if method == "kfac" and "weight" in name:
            # K-FAC takes a convolution's positions to be independent, and these are not.
            share = 0.7 if exact.shape == (192, 192) else 1.0
            assert distance(found, exact) < share * distance(exact.diag().diag(), exact)
        else:
            assert distance(found.diag(), exact.diag()) < 0.15


def test_the_factors_have_the_shape_that_curvlinops_finds():
    curvlinops = pytest.importorskip("curvlinops")
    layers = [nn.Conv2d(2, 3, 3, stride=2, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4)]
    net, x = nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 3)), correlated(64, 2, 4, 4)
    prior, data = learned(net, x), [(x, torch.zeros(64, dtype=torch.long))]
    for name in ("0.weight", "3.weight"):
        weight = net.get_parameter(name)
        theirs = curvlinops.KFACLinearOperator(
            net, nn.CrossEntropyLoss(), [weight], data, fisher_type="type-2"
        )
        theirs = theirs @ torch.eye(weight.numel())
        ours = dense(prior, name)
        assert distance(ours / ours.trace(), theirs / theirs.trace()) < 0.03


def test_a_wide_convolution_is_split_by_channels_and_positions():
    """With a separable input, and outputs that do not overlap, the split loses nothing."""
    net = nn.Sequential(nn.Conv1d(33, 2, 4, stride=4), nn.Flatten(), nn.Linear(2, 2))
    x = torch.randn(33, 33) @ torch.randn(4000, 33, 4) @ torch.randn(4, 4)
    prior = learned(net, x, 500, task="regression")
    assert [len(factor) for factor in prior.blocks["0.weight"].products[0].factors] == [2, 33, 4]
    exact = torch.kron(net[2].weight.T @ net[2].weight, x.flatten(1).T @ x.flatten(1)).detach()
    assert distance(dense(prior, "0.weight"), exact) < 0.12


def test_a_loss_of_ones_own_gives_the_empirical_fisher():
    net, x = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)), correlated(32, 3)
    y = net(x).detach()[:, 0] + 2 + torch.randn(32)  # biased, so the gradients' mean is not zero
    prior = learned(net, TensorDataset(x, y), 1500, method="laplace", loss=F.huber_loss)
    each = [
        torch.autograd.grad(F.huber_loss(net(a)[0], b), net[0].weight)[0]
        for a, b in zip(x, y, strict=True)
    ]
    assert distance(1 / prior.variance["0.weight"], torch.stack(each).square().sum(0)) < 0.1


def test_an_activation_in_place_and_padding_tokens_change_nothing():
    class Text(nn.Module):
        def __init__(self, inplace):
            super().__init__()
            torch.manual_seed(1)
            self.body, self.head = (
                nn.Sequential(nn.Linear(3, 4), nn.ELU(inplace=inplace)),
                nn.Linear(4, 2),
            )

        def forward(self, x):
            return self.head(self.body(x)[:, :2].sum(1))

    x = correlated(32, 5, 3)
    plain, padded = learned(Text(False), x[:, :2], 4), learned(Text(True), x, 4)
    torch.testing.assert_close(dense(padded, "body.0.weight"), dense(plain, "body.0.weight"))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 4), st.floats(0.01, 100))
def test_the_density_and_the_penalty_are_those_of_the_dense_gaussian(inputs, outputs, scale):
    net = nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh(), nn.Linear(outputs, 3)).double()
    prior = learned(net, correlated(20, inputs).double(), 2, weight_decay=0.01)
    precision = torch.block_diag(*(dense(prior, name) for name in prior.mean)) / scale
    mean = torch.cat([mean.flatten() for mean in prior.mean.values()])
    theirs, prior = MultivariateNormal(mean, precision_matrix=precision), prior.rescale(scale)
    w = torch.randn_like(mean).requires_grad_()
    weights = {"0.weight": w[:-outputs].view(outputs, inputs), "0.bias": w[-outputs:]}
    torch.testing.assert_close(prior.log_prob(weights), theirs.log_prob(w))
    torch.testing.assert_close(
        *(torch.autograd.grad(x, w)[0] for x in (prior.penalty(weights), -theirs.log_prob(w)))
    )
    assert prior.mean_variance == pytest.approx(float(theirs.variance.mean()))


@pytest.fixture
def linear():
    net = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 2, bias=False))
    return net, learned(net, correlated(16, 3), 8, task="regression", weight_decay=0.05)


def test_draws_have_the_priors_covariance(linear):
    prior = linear[1].rescale(3)
    draws = torch.stack([prior.sample()["0.weight"].flatten() for _ in range(4000)])
    assert distance(draws.T.cov(), dense(prior, "0.weight").inverse()) < 0.08


@pytest.mark.parametrize(
    ("sampler", "lr", "scale", "tasks"),
    [(bt.SGHMC, 0.02, 1.0, 2), (bt.SGHMC, 0.02, 1e-6, 1), (bt.SGLD, 0.06, 1.0, 1)],
)
def test_the_samplers_find_a_conjugate_posterior_however_stiff(linear, sampler, lr, scale, tasks):
    net, prior = linear[0], linear[1].rescale(scale)
    if tasks == 2:
        second = [(correlated(16, 3), torch.randn(16, 2))]
        prior = bt.transfer(net, second, prior, scale=1, epochs=2).prior()
        prior.load_into(net)
    x, y, weight = torch.randn(20, 3), torch.randn(20, 2), net[0].weight
    before = dense(prior, "0.weight").double()
    covariance = (before + torch.kron(torch.eye(2), x.T @ x)).inverse()
    mean = covariance @ (before @ weight.detach().flatten().double() + (y.T @ x).flatten())
    optimizer, draws = sampler(net.named_parameters(), prior, lr, num_data=20, seed=0), []
    for _ in range(12_000):
        weight.grad = ((x @ weight.T - y).T @ x / 20).detach()
        optimizer.step()
        draws.append(weight.detach().flatten().double())
    white = torch.linalg.solve(
        torch.linalg.cholesky(covariance), (torch.stack(draws[500:]) - mean).T
    )
    assert white.mean(1).abs().max() < 0.25
    assert (white.cov() - torch.eye(6)).abs().max() < 0.25


def test_a_copied_optimizer_keeps_its_prior(linear):
    optimizer = bt.SGHMC(linear[0].named_parameters(), linear[1], num_data=5)
    assert copy.deepcopy(optimizer).prior.fingerprint == linear[1].fingerprint


def test_the_penalty_is_exact_under_autocast(linear):
    weights = {"0.weight": torch.randn(2, 3)}
    with torch.autocast("cpu", torch.bfloat16):
        inside = linear[1].penalty(weights)
    assert inside == linear[1].penalty(weights)


def test_it_saves_small_and_a_damaged_file_is_refused(tmp_path):
    layers = [nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.Linear(128, 128)]
    prior = learned(nn.Sequential(*layers, nn.Linear(128, 3)), torch.randn(16, 128), 1).rescale(2)
    prior.save_pretrained(tmp_path)
    path = tmp_path / "prior.safetensors"
    assert bt.load_prior(tmp_path).fingerprint == prior.fingerprint
    assert path.stat().st_size < 3.05 * 4 * prior.size
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(ValueError, match="damaged"):
        bt.load_prior(path)


def test_it_is_learned_from_images_and_holds_fit_near_the_source(photos, tiny, tmp_path, capsys):
    file, net = tmp_path / "prior.safetensors", TinyNet()
    bt.learn_prior(net, photos / "train", method="kfac", image_size=16, fisher_batches=3, out=file)
    main(["inspect", str(file)])
    assert '"kfac"' in capsys.readouterr().out
    prior = bt.load_prior(file)

    def moved(scale):
        model = bt.fit(
            colour_images(8, 0), prior=file, scale=scale, lr=0.01, **tiny | {"steps": 40}
        )
        assert model.record["prior"]["method"] == "kfac"
        return float(prior.penalty(model._state.posterior.samples[0].backbone.state_dict()))

    assert 0 < moved(1e-3) < moved(1e3) / 10 < math.inf
