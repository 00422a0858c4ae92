import math

import pytest
import torch
from helpers import dense, flat, random_prior
from scipy.optimize import minimize_scalar
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

import bayes_transfer as bt
from bayes_transfer import rescale
from bayes_transfer.bayes.fisher import diagonal_fisher
from bayes_transfer.rescale import Diverged, grid_search


@pytest.mark.parametrize("best", [1e-6, 1e-3, 1.0])
def test_the_search_walks_past_an_edge(best):
    search = grid_search(lambda x: math.log(x / best) ** 2, [1e-4, 1e-3, 1e-2], extend=3)
    assert search.best == pytest.approx(best)
    assert len(search.scores) == (3 if best == 1e-3 else 6)


def test_the_search_stops_on_a_plateau():
    assert len(grid_search(lambda x: 1e-6 / x, [1, 10, 100], extend=3).scores) == 3


def test_a_diverged_run_is_a_bad_point_and_all_of_them_an_error():
    def score(x):
        if x > 1:
            raise Diverged("Lower lr.")
        return math.nan if x < 0.1 else -x

    assert grid_search(score, [0.01, 0.1, 1, 10]).best == 1
    with pytest.raises(Diverged, match="Every point.*Lower lr"):
        grid_search(score, [10, 100])


class LinearGaussian:
    """Orthogonal columns make the curvature diagonal, so the Laplace evidence is exact."""

    def __init__(self):
        self.prior = random_prior({"a.weight": (8,), "a.bias": (4,), "b.weight": (12,)}, 2)
        self.x = torch.linalg.qr(torch.randn(40, 24, dtype=torch.float64)).Q * (
            1 + 5 * torch.rand(24)
        )
        self.y = self.x @ flat(self.prior.rescale(5.0).sample()) + torch.randn(40)
        self.curvature = self.by_name(self.x.square().sum(0))

    def by_name(self, values):
        return dict(zip(self.prior.blocks, values.split([8, 4, 12]), strict=True))

    def exact(self, prior):
        covariance = self.x @ dense(prior) @ self.x.T + torch.eye(40)
        return MultivariateNormal(self.x @ flat(prior.mean), covariance).log_prob(self.y).item()

    def map(self, prior):
        precision = torch.linalg.inv(dense(prior))
        pull = precision @ flat(prior.mean) + self.x.T @ self.y
        return self.by_name(torch.linalg.solve(precision + self.x.T @ self.x, pull))


@pytest.mark.parametrize("scale", [0.01, 1.0, 100.0])
def test_the_evidence_is_exact_for_a_linear_gaussian_model(scale):
    model = LinearGaussian()
    prior = model.prior.rescale(scale, layers={"b.weight": 3.0})
    weights = model.map(prior)
    fit = torch.distributions.Normal(model.x @ flat(weights), 1).log_prob(model.y).sum().item()
    penalty = float(prior.distances(weights).sum()) + rescale.occam(prior, model.curvature)[0]
    assert fit - penalty / 2 == pytest.approx(model.exact(prior))


@pytest.mark.parametrize("per_layer", [False, True])
def test_the_updates_end_at_the_exact_evidences_maximum(per_layer):
    model = LinearGaussian()
    prior = model.prior
    for _ in range(100):
        prior = rescale.evidence_step(prior, model.map(prior), model.curvature, per_layer)
    for names in (["a.weight", "a.bias"], ["b.weight"]) if per_layer else (list(prior.blocks),):
        for change in (0.98, 1.02):
            assert model.exact(prior.rescale(layers=dict.fromkeys(names, change))) < model.exact(
                prior
            )


def test_the_elbo_scale_minimises_the_kl_divergence():
    prior = random_prior({"w": (300,)}, 2)
    weights, tau = prior.rescale(0.5).sample(), 0.2
    q = MultivariateNormal(flat(weights), tau * flat(prior.variance).diag())

    def kl(scale):
        return kl_divergence(q, MultivariateNormal(flat(prior.mean), scale * dense(prior))).item()

    best = minimize_scalar(kl, bounds=(0.01, 10), method="bounded").x
    assert rescale.elbo_scale(prior, weights, tau) == pytest.approx(best, rel=0.01)


def test_the_floor_does_not_decide_a_learned_scale(monkeypatch):
    found = []
    for floor in (1e-9, 1e-6, 1e-2):
        monkeypatch.setattr("bayes_transfer.prior.FLOOR", floor)
        full = random_prior({"w": (1000,)}, 2, decades=(-8, -4))
        alive = torch.arange(1000) >= 10
        prior = bt.GaussianPrior(
            full.mean, {"w": full.variance["w"] * alive}, {"w": full.factor["w"] * alive}
        )
        weights, curvature = prior.sample(), {"w": torch.full((1000,), 1e6)}
        stepped = rescale.evidence_step(prior, weights, curvature, per_layer=False)
        found.append([rescale.elbo_scale(prior, weights, 0.1), stepped.mean_variance])
    assert found[0] == pytest.approx(found[1], rel=0.01)
    assert found[2] == pytest.approx(found[1], rel=0.01)


def test_the_fisher_of_16_bit_weights_keeps_growing():
    net, x = nn.Linear(1, 2, dtype=torch.bfloat16), torch.zeros(1, 1, dtype=torch.bfloat16)
    nn.init.zeros_(net.bias)
    fisher = diagonal_fisher((net(x) for _ in range(600)), {"bias": net.bias})
    assert fisher["bias"].tolist() == [0.25, 0.25]  # p(1 - p)


def test_the_fisher_matches_laplace_torch():
    laplace = pytest.importorskip("laplace")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).eval()
    x = 2 * torch.randn(16, 1, 4, 4)
    theirs = laplace.Laplace(
        net, "classification", subset_of_weights="all", hessian_structure="diag"
    )
    theirs.fit(torch.utils.data.DataLoader(list(zip(x, torch.zeros(16).long(), strict=True)), 16))
    ours = diagonal_fisher((net(x) for _ in range(5000)), dict(net.named_parameters()))
    torch.testing.assert_close(16 * flat(ours), theirs.H.double(), rtol=0.08, atol=0)
