"""Every sampler against a conjugate posterior, and the traps of the damped step."""

import copy
import warnings

import pytest
import torch
from helpers import dense, flat, parameters_at, random_prior
from torch import nn

import bayes_transfer as bt
from bayes_transfer.sampling import diagnostics
from bayes_transfer.sampling.schedules import Schedule

N = 50


class Conjugate:
    """A Gaussian likelihood with diagonal curvature, under a prior with stiff variances."""

    def __init__(self, size, rank, decades=(-10, 0)):
        prior = random_prior(
            {"a": (size // 2,), "b": (size // 2,)}, rank, 1, decades, torch.float32
        )
        # Small means leave float32 room for a spread of 1e-5.
        mean = {name: 0.01 * m for name, m in prior.mean.items()}
        self.prior = bt.GaussianPrior(mean, prior.variance, prior.factor)
        self.curvature = {name: 0.5 + torch.rand(size // 2) for name in "ab"}
        self.peak = {name: torch.randn(size // 2) for name in "ab"}
        self.weights = parameters_at(mean)
        precision = torch.linalg.inv(dense(self.prior))
        self.covariance = torch.linalg.inv(precision + N * flat(self.curvature).diag())
        self.mean = self.covariance @ (
            precision @ flat(mean) + N * flat(self.curvature) * flat(self.peak)
        )

    def steps(self, optimizer, schedule):
        for step in range(schedule.steps):
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * schedule.rate(step % schedule.steps)
            for name, weight in self.weights.items():
                weight.grad = self.curvature[name] * (weight.detach() - self.peak[name])
            yield step
            optimizer.step()

    def white(self, draws, temperature):
        """Draws that would be standard normal if the sampler were exact."""
        root = torch.linalg.cholesky(temperature * self.covariance)
        offsets = (torch.stack(draws) - self.mean).T
        return torch.linalg.solve_triangular(root, offsets, upper=False).T


SAMPLERS = {
    "sghmc": lambda w, p, **k: bt.SGHMC(w, p, lr=0.05, num_data=N, seed=0, **k),
    "sgld": lambda w, p, **k: bt.SGLD(w, p, lr=0.1, damping=1.0, num_data=N, seed=0, **k),
}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_temperature_zero_finds_the_exact_map(sampler, fused):
    problem = Conjugate(40, 3)
    optimizer = SAMPLERS[sampler](
        problem.weights.items(), problem.prior, temperature=0, fused=fused
    )
    list(problem.steps(optimizer, Schedule("constant", 400)))
    assert problem.white([flat(problem.weights)], 1).abs().max() < 0.01


@pytest.mark.parametrize("temperature", [1.0, 0.1])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_mean_and_covariance_at_a_constant_rate(sampler, temperature):
    problem = Conjugate(24, 3)
    optimizer = SAMPLERS[sampler](problem.weights.items(), problem.prior, temperature=temperature)
    draws = [flat(problem.weights) for _ in problem.steps(optimizer, Schedule("constant", 10_000))]
    white = problem.white(draws[300:], temperature)
    assert white.mean(0).abs().max() < 0.2
    assert white.var(0).mean() == pytest.approx(1, abs=0.08)
    assert (white.T.cov() - torch.eye(24)).abs().max() < 0.2


@pytest.mark.parametrize("temperature", [1.0, 0.1])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_mean_and_covariance_at_the_ends_of_cycles(sampler, temperature):
    problem = Conjugate(400, 3)
    optimizer = SAMPLERS[sampler](problem.weights.items(), problem.prior, temperature=temperature)
    draws = []
    for _ in range(44):
        list(problem.steps(optimizer, Schedule("cosine", 50)))
        draws.append(flat(problem.weights))
    white = problem.white(draws[4:], temperature)
    assert white.mean(0).square().mean() < 0.04  # 1/40 for independent draws
    assert 0.93 < white.square().mean() < 1.15
    assert (white.T.cov() - torch.eye(400)).triu(1).square().mean() < 0.016  # 1/78 likewise


def test_the_plain_step_with_groups_at_different_rates_keeps_the_target():
    problem = Conjugate(8, 2, decades=(-3, -1))
    groups = [
        {"params": [item], "lr": lr}
        for item, lr in zip(problem.weights.items(), (0.02, 0.1), strict=True)
    ]
    optimizer = bt.SGHMC(groups, problem.prior, num_data=N, seed=0, fused=False)
    draws = [flat(problem.weights) for _ in problem.steps(optimizer, Schedule("constant", 10_000))]
    assert (problem.white(draws[300:], 1).T.cov() - torch.eye(8)).abs().max() < 0.2


def test_nesterov_with_noise_warns_and_is_too_cold_in_stiff_directions():
    problem = Conjugate(400, 0, decades=(-10, -8))
    with pytest.warns(UserWarning, match="Nesterov"):
        optimizer = SAMPLERS["sghmc"](problem.weights.items(), problem.prior, nesterov=True)
    draws = [flat(problem.weights) for _ in problem.steps(optimizer, Schedule("constant", 600))]
    assert 0.6 < problem.white(draws[100:], 1).square().mean() < 0.85


SCHEDULERS = {
    "none": lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda _: 1.0),
    "through zero": lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 5),
    "warm-up from zero": lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda i: i / 10),
    "one cycle": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 20),
}


def regression():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4, 1))
    return net, torch.randn(8, 2, 3, 3)


def take_steps(net, x, optimizer, count, scheduler=None):
    for _ in range(count):
        optimizer.zero_grad()
        (net(x) - 1).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return flat(dict(net.named_parameters()))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    "extra", [{"momentum": 0.0}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}]
)
def test_temperature_zero_without_a_prior_is_sgd(extra, scheduler, fused):
    ends = []
    for kind, own in (
        (torch.optim.SGD, {}),
        (bt.SGHMC, {"num_data": 8, "temperature": 0, "fused": fused}),
    ):
        net, x = regression()
        optimizer = kind(net.named_parameters(), lr=0.05, weight_decay=0.01, **extra, **own)
        ends.append(take_steps(net, x, optimizer, 15, SCHEDULERS[scheduler](optimizer)))
    torch.testing.assert_close(*ends, rtol=1e-5, atol=1e-6)


def test_a_zero_rate_clears_the_noisy_momentum():
    net, x = regression()
    optimizer = bt.SGHMC(net.named_parameters(), num_data=8)
    before = take_steps(net, x, optimizer, 3)
    optimizer.param_groups[0]["lr"] = 0.0
    assert torch.equal(take_steps(net, x, optimizer, 1), before)
    optimizer.param_groups[0]["lr"] = 1e-12
    torch.testing.assert_close(take_steps(net, x, optimizer, 1), before, rtol=0, atol=1e-5)


def test_a_zero_variance_pins_its_weight():
    net, x = regression()
    variance = torch.tensor([0.0, 1e-45, 1e-2, 1e-2])
    prior = bt.GaussianPrior({"0.bias": net[0].bias}, {"0.bias": variance})
    take_steps(net, x, bt.SGHMC(net.named_parameters(), prior, num_data=8), 20)
    assert (net[0].bias != prior.mean["0.bias"]).tolist() == [False, False, True, True]


@pytest.mark.parametrize("fused", [True, False])
def test_curvature_along_the_top_direction_survives_millions_of_weights(fused):
    size, d = 4_000_000, 1e-6
    torch.manual_seed(0)
    direction = (torch.rand(size) + 0.5) * 1e-3
    prior = bt.GaussianPrior(None, {"w": torch.full((size,), d)}, {"w": direction[None]})
    w = nn.Parameter(direction.clone())
    w.grad = torch.zeros(size)
    optimizer = bt.SGHMC([("w", w)], prior, 1e-9, num_data=1, temperature=0, damping=d, fused=fused)
    optimizer.step()
    length = direction.double().square().sum()
    pull = optimizer.state[w]["momentum_buffer"].double() @ direction.double() / length
    assert pull == pytest.approx(1 / (2 * d + length), rel=0.5)  # a plain product is off 100-fold


def test_frozen_parameters_stay_and_condition_the_rest():
    problem = Conjugate(8, 2, decades=(-3, -1))
    frozen = problem.weights["a"].requires_grad_(False).add_(0.1)
    before = frozen.clone()
    optimizer = SAMPLERS["sghmc"](problem.weights.items(), problem.prior, temperature=0)
    list(problem.steps(optimizer, Schedule("constant", 400)))
    c, mean = problem.covariance, problem.mean
    wanted = mean[4:] + c[4:, :4] @ torch.linalg.solve(c[:4, :4], before - mean[:4])
    assert torch.equal(frozen, before)
    torch.testing.assert_close(problem.weights["b"].detach().double(), wanted, rtol=0, atol=1e-4)


def prior_for(net):
    shapes = {name: w.shape for name, w in net[0].named_parameters(prefix="0")}
    return random_prior(shapes, 2, dtype=torch.float32)


def test_state_dict_resumes_exactly_and_seeds_differ():
    def start(seed):
        net, x = regression()
        return net, x, bt.SGHMC(net.named_parameters(), prior_for(net), num_data=8, seed=seed)

    net, x, optimizer = start(1)
    take_steps(net, x, optimizer, 4)
    saved = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
    again, _, resumed = start(2)
    again.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    end = take_steps(net, x, optimizer, 4)
    assert torch.equal(take_steps(again, x, resumed, 4), end)
    assert not torch.allclose(take_steps(*start(2), 8), end)


@pytest.mark.parametrize("variant", ["channels_last", "float64", "scaler", "autocast"])
def test_formats_dtypes_and_loss_scaling_give_the_same_steps(variant):
    net, x = regression()
    options = {"num_data": 8, "temperature": 0}
    wanted = take_steps(net, x, bt.SGHMC(net.named_parameters(), prior_for(net), **options), 5)
    net, x = regression()
    optimizer = bt.SGHMC(net.named_parameters(), prior_for(net), **options)
    net.to(
        memory_format=torch.channels_last if variant == "channels_last" else torch.preserve_format
    )
    net.to(torch.float64 if variant == "float64" else torch.float32)
    scaler = torch.amp.GradScaler("cpu", enabled=variant == "scaler")
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=variant == "autocast"):
            loss = (net(x.to(net[0].bias)) - 1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    found = flat(dict(net.named_parameters()))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.01 if variant == "autocast" else 1e-5)


def test_a_prior_that_does_not_match_is_named():
    net, _ = regression()
    for mean, message in (
        ({"missing": torch.ones(1)}, "'missing' matches no"),
        ({"0.bias": torch.ones(9)}, "'0.bias' is"),
    ):
        with pytest.raises(ValueError, match=message):
            bt.SGLD(net.named_parameters(), bt.GaussianPrior(mean, 1.0), num_data=8)
    with pytest.raises(ValueError, match="named_parameters"):
        bt.SGLD(net.parameters(), prior_for(net), num_data=8)
    with pytest.raises(ValueError, match="num_data"):
        bt.SGLD(net.parameters(), num_data=0)


def test_leaving_out_frozen_parameters_is_refused_with_the_remedy():
    net, _ = regression()
    prior = prior_for(net)
    net[0].requires_grad_(False)
    trainable = [(name, w) for name, w in net.named_parameters() if w.requires_grad]
    with pytest.raises(ValueError, match="frozen, pass them too"):
        bt.SGHMC(trainable, prior, num_data=8)


def test_a_covered_name_may_stand_for_one_parameter_only():
    body, head = nn.Linear(4, 4), nn.Linear(4, 4)
    prior, both = (
        bt.GaussianPrior.isotropic(body),
        [*body.named_parameters(), *head.named_parameters()],
    )
    with pytest.raises(ValueError, match="same name"):
        bt.SGHMC(both, prior, num_data=8)
    without = bt.SGHMC(both, num_data=8)  # with no prior, names do not matter
    with pytest.raises(ValueError, match="same name"):
        without.prior = prior
    optimizer = bt.SGHMC(body.named_parameters(), prior, num_data=8)
    with pytest.raises(ValueError, match="same name"):
        optimizer.add_param_group({"params": head.named_parameters()})
    optimizer.add_param_group({"params": head.named_parameters("head")})
    assert len(optimizer.param_groups) == 2


def test_a_checkpoint_made_under_a_wrapper_keeps_the_prior_attached():
    ends = []
    for wrap in (lambda net: net, nn.DataParallel):
        net, x = regression()
        prior = prior_for(net)
        saved = bt.SGHMC(wrap(net).named_parameters(), prior, num_data=8, seed=0).state_dict()
        optimizer = bt.SGHMC(net.named_parameters(), prior, num_data=8)
        optimizer.load_state_dict(saved)
        ends.append(take_steps(net, x, optimizer, 3))
    assert torch.equal(*ends)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o, **k: torch.optim.lr_scheduler.OneCycleLR(o, 0.01, 20, **k),
        lambda o, **k: torch.optim.lr_scheduler.CyclicLR(o, 0.001, 0.01, 3, **k),
    ],
)
def test_only_its_own_argument_gives_sgld_momentum(scheduler):
    def end(kind, cycle_momentum=True, **options):
        net, x = regression()
        optimizer = kind(net.named_parameters(), num_data=8, seed=0, **options)
        return take_steps(net, x, optimizer, 8, scheduler(optimizer, cycle_momentum=cycle_momentum))

    with pytest.warns(UserWarning, match="SGLD has no momentum"):
        assert torch.equal(end(bt.SGLD), end(bt.SGLD, cycle_momentum=False))
    assert torch.equal(end(bt.SGLD, momentum=0.9), end(bt.SGHMC))
    assert torch.equal(end(bt.SGLD, False, momentum=0.5), end(bt.SGHMC, False, momentum=0.5))


def small_steps(dtype, fused=True):
    """Steps far below 16 bits' resolution, under a stiff prior whose second tensor is frozen."""
    prior = random_prior({"a": (300,), "b": (50,)}, 2, decades=(-9, -5), dtype=torch.float32)
    weights = parameters_at({name: mean.to(dtype) for name, mean in prior.mean.items()})
    weights["a"].grad = torch.ones_like(weights["a"])
    weights["b"].requires_grad_(False)
    return weights, bt.SGHMC(weights.items(), prior, 1e-4, num_data=100, seed=0, fused=fused)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_the_float32_chain_and_resume_exactly(dtype, fused):
    (wanted, full), (_, first) = small_steps(torch.float32, fused), small_steps(dtype, fused)
    weights, resumed = small_steps(dtype, fused)
    start = weights["a"].detach().clone()
    for step in range(60):
        if step == 30:
            weights["a"].data.copy_(first.param_groups[0]["params"][0])
            resumed.load_state_dict(first.state_dict())
        for optimizer in (full, first, resumed) if step >= 30 else (full, first):
            optimizer.step()
    assert torch.equal(weights["a"], wanted["a"].to(dtype)) and (weights["a"] != start).sum() > 30
    assert diagnostics.temperatures(resumed) == pytest.approx(diagnostics.temperatures(full))


def test_an_edit_to_a_16_bit_weight_is_not_undone():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    optimizer = bt.SGLD([weight], lr=1e-3, num_data=1, temperature=0)
    for step in range(125):
        if step == 124:
            weight.data[0] = 5
        optimizer.step()
    assert weight.tolist() == [5, 0.875]


@pytest.mark.parametrize(("noise", "finding"), [(1.0, None), (2.0, "too hot"), (0.5, "too cold")])
def test_temperature_diagnostics_flag_a_sampler_with_the_wrong_noise(noise, finding):
    problem = Conjugate(200, 2, decades=(-6, 0))
    optimizer = SAMPLERS["sghmc"](
        problem.weights.items(), problem.prior, temperature=0.5 * noise**2
    )
    steps = problem.steps(optimizer, Schedule("constant", 1500))
    readings = [
        diagnostics.temperatures(optimizer) for step in steps if step > 200 and step % 5 == 0
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        findings = diagnostics.diagnose(readings=readings, temperature=0.5)
    assert len(findings) == len(caught) == (2 if finding else 0)
    assert all(finding in text for text in findings)
    for kind in ("kinetic", "configurational"):
        mean = sum(reading[kind] for reading in readings) / len(readings)
        assert mean == pytest.approx(0.5 * noise**2, rel=0.15)


@pytest.mark.parametrize(("lr", "stuck"), [(0.05, False), (1e-6, True)])
def test_mixing_diagnostics_flag_chains_that_barely_move(lr, stuck):
    chains = []
    for seed in range(3):
        problem = Conjugate(10, 0, decades=(-2, 0))
        torch.manual_seed(seed)
        problem.weights = parameters_at(problem.prior.sample())
        optimizer = bt.SGHMC(problem.weights.items(), problem.prior, lr, num_data=N)
        draws = [flat(problem.weights) for _ in problem.steps(optimizer, Schedule("constant", 700))]
        chains.append(torch.stack(draws[100::3]))
    with warnings.catch_warnings(action="ignore"):
        text = " ".join(diagnostics.diagnose(predictions=torch.stack(chains).numpy()))
    assert ("chains disagree" in text) == ("independent ones" in text) == stuck


def test_effective_size_of_an_autoregression_and_a_rising_loss():
    torch.manual_seed(0)
    draws = torch.randn(4, 2000, 30)
    for t in range(1, 2000):
        draws[:, t] += 0.8 * draws[:, t - 1]
    assert diagnostics.effective_size(draws.numpy()).mean() == pytest.approx(
        8000 * 0.2 / 1.8, rel=0.1
    )
    assert diagnostics.r_hat(draws.numpy()).max() < 1.03
    with pytest.warns(UserWarning, match="loss rose"):
        diagnostics.diagnose(losses=[1, 1, 3, 9])


def test_schedules_follow_torchs():
    for kind, scheduler in (
        ("cyclical", lambda o: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, 10)),
        ("cosine", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 30)),
        ("polynomial", lambda o: torch.optim.lr_scheduler.PolynomialLR(o, 30, 0.9)),
    ):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
        theirs, ours = scheduler(optimizer), Schedule(kind, 30, samples=3)
        for step in range(30):
            assert ours.rate(step) == pytest.approx(theirs.get_last_lr()[0])
            optimizer.step()
            theirs.step()
    assert [Schedule("cyclical", 8, 2).noisy(i) for i in range(8)] == [False, False, True, True] * 2


@pytest.mark.parametrize(("temperature", "power"), [(0, 1), (1e-30, 0.5)])
def test_the_velocity_follows_the_rate_and_under_noise_its_root(temperature, power):
    w = nn.Parameter(torch.zeros(1))
    optimizer = bt.SGHMC([("w", w)], lr=0.1, num_data=1, temperature=temperature)
    w.grad = torch.ones(1)
    optimizer.step()
    optimizer.param_groups[0]["lr"], w.grad = 0.025, torch.zeros(1)
    optimizer.step()
    assert w.item() == pytest.approx(-0.1 * (1 + 0.9 * 0.25**power))
