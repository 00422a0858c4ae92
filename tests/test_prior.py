import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TinyNet, dense, flat, parameters_at, random_prior
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal

import bayes_transfer as bt
from bayes_transfer.bayes.blocks import as_blocks

SHAPES = {"a.weight": (3, 4), "a.bias": (3,), "b.weight": (2, 2, 2)}


@pytest.mark.parametrize("rank", [0, 1, 4])
@pytest.mark.parametrize("decades", [(-2, 0), (-10, 0)])
def test_density_and_gradient_match_a_dense_gaussian(rank, decades):
    prior = random_prior(SHAPES, rank, decades=decades).rescale(3.0, low_rank=0.5)
    weights = parameters_at(prior.sample())
    x = flat(weights).requires_grad_()
    wanted = MultivariateNormal(flat(prior.mean), dense(prior)).log_prob(x)
    found = prior.log_prob(weights | {"uncovered": torch.ones(2)})
    (wanted + found).backward()
    assert found.item() == pytest.approx(wanted.item(), rel=1e-8)
    grads = flat({name: w.grad for name, w in weights.items()})
    torch.testing.assert_close(grads, x.grad, rtol=1e-6, atol=0)


def test_draws_have_the_priors_moments():
    prior = random_prior({"a": (2,), "b": (3,)}, 2).rescale(2.0)
    draws = torch.stack([flat(prior.sample()) for _ in range(4000)]) - flat(prior.mean)
    white = draws @ torch.linalg.inv(torch.linalg.cholesky(dense(prior))).T
    assert white.mean(0).abs().max() < 0.07
    assert (white.T.cov() - torch.eye(5)).abs().max() < 0.1


def test_rescaling_multiplies_the_covariance_and_copies_nothing():
    prior = random_prior(SHAPES, 2)
    scaled = prior.rescale(10.0, layers={"a.bias": 4.0})
    root = torch.tensor([1.0] * 12 + [2.0] * 3 + [1.0] * 8)
    torch.testing.assert_close(dense(scaled), 10 * root[:, None] * dense(prior) * root)
    assert scaled.mean_variance == pytest.approx(dense(scaled).diag().mean().item())
    for name, block in prior.blocks.items():
        assert all(a is b for a, b in zip(block[:3], scaled.blocks[name][:3], strict=True))


@pytest.mark.parametrize("rank", [0, 2, 4])
def test_truncation_keeps_the_top_singular_directions(rank):
    prior = random_prior(SHAPES, 4).rescale(2.0, layers={"b.weight": 9.0})
    diagonal = flat(prior.variance).diag()
    u, s, _ = np.linalg.svd((dense(prior) - diagonal).numpy())
    cut = prior.truncate(rank)
    assert cut.rank == rank
    wanted = u[:, :rank] * s[:rank] @ u[:, :rank].T
    np.testing.assert_allclose(dense(cut) - diagonal, wanted, atol=1e-9)
    np.testing.assert_allclose(cut.spectrum(), s[:rank])


def test_zero_variances_get_a_small_floor_in_the_density_alone():
    prior = bt.GaussianPrior(None, {"w": torch.tensor([0.0, 1e-8, 2e-8, 3e-8])})
    assert 0 < prior.floors["w"] <= 0.01 * 2e-8
    assert prior.log_prob({"w": torch.zeros(4)}).isfinite()
    assert prior.sample()["w"][0] == 0


def test_isotropic_priors_take_no_memory_for_what_they_lack(tmp_path):
    net = nn.Linear(500, 500)
    bt.GaussianPrior.isotropic(net, 0.1, center="zero").save(tmp_path / "zero.safetensors")
    prior = bt.load_prior(tmp_path / "zero.safetensors").rescale(2.0)
    assert (tmp_path / "zero.safetensors").stat().st_size < 2000
    tensors = [*prior.mean.values(), *prior.variance.values()]
    assert all(t.untyped_storage().nbytes() < 2000 for t in tensors)
    normal = torch.distributions.Normal(0, 0.2**0.5)
    wanted = sum(normal.log_prob(w).sum() for w in net.parameters())
    assert prior.log_prob(dict(net.named_parameters())).item() == pytest.approx(wanted.item())


def test_the_mean_does_not_move_with_the_network():
    net = TinyNet()
    prior, before = bt.GaussianPrior.isotropic(net), net.fc.bias.detach().clone()
    net.fc.bias.data += 1
    assert torch.equal(prior.mean["fc.bias"], before)


@pytest.mark.parametrize(
    ("variance", "factor", "message"),
    [
        (torch.tensor([1.0, float("nan")]), None, "'w' holds NaN"),
        (torch.tensor([1.0, -1.0]), None, "'w' holds negative"),
        (torch.ones(3), None, "must be \\(2,\\)"),
        (torch.ones(2), {"other": torch.ones(1, 2)}, "other"),
        (torch.ones(2), {"w": torch.ones(2, 3)}, "factor of 'w'"),
    ],
)
def test_bad_tensors_are_named(variance, factor, message):
    with pytest.raises(ValueError, match=message):
        bt.GaussianPrior({"w": torch.zeros(2)}, {"w": variance}, factor)


def collect(snapshots, rank):
    net = nn.ParameterDict({"w": nn.Parameter(torch.tensor(snapshots[0]))})
    swag = bt.SWAG(net, rank=rank)
    for snapshot in snapshots[1:]:
        net["w"].data.copy_(torch.tensor(snapshot))
        swag.collect()
    return swag


@pytest.mark.parametrize(("count", "rank"), [(30, 5), (3, 5), (10, 0)])
def test_swag_matches_numpy_on_tiny_spreads_about_one(count, rank):
    rng = np.random.default_rng(0)
    snapshots = (rng.uniform(0.9, 1.1, 40) + 1e-6 * rng.normal(size=(count + 1, 40))).astype("f4")
    prior = collect(snapshots, rank).prior()
    seen = snapshots[1:].astype(np.float64)
    wanted = np.diag(seen.var(0))
    if rank:
        deviations = (seen - seen.cumsum(0) / np.arange(1, count + 1)[:, None])[-rank:]
        wanted = wanted / 2 + deviations.T @ deviations / (2 * (len(deviations) - 1))
    np.testing.assert_allclose(prior.mean["w"], seen.mean(0), rtol=0, atol=1e-7)
    np.testing.assert_allclose(dense(prior), wanted, rtol=1e-4, atol=1e-17)


def test_swag_memory_is_fixed_and_its_prior_outlives_further_collecting():
    swag = collect(np.random.default_rng(0).normal(size=(40, 100)).astype("f4"), rank=4)
    held = [
        t for part in swag.state_dict().values() if isinstance(part, dict) for t in part.values()
    ]
    assert sum(t.numel() for t in held) == (4 + 3) * 100
    prior = swag.prior()
    before = dense(prior)
    swag.collect()
    assert torch.equal(dense(prior), before)


def test_batchnorm_statistics_go_with_the_centre():
    net = TinyNet()
    swag = bt.SWAG(net)
    with pytest.raises(ValueError, match="two snapshots"):
        swag.prior()
    for _ in range(2):
        net(torch.rand(4, 3, 8, 8))
        swag.collect()
    assert torch.equal(swag.prior().buffers["bn.running_var"], net.bn.running_var)
    assert torch.equal(swag.prior("pretrained").buffers["bn.running_var"], torch.ones(8))


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    shapes=st.dictionaries(
        st.text(min_size=1, max_size=8),
        st.lists(st.integers(1, 3), max_size=3).map(tuple),
        min_size=1,
        max_size=3,
    ),
    rank=st.integers(0, 3),
    scale=st.floats(1e-8, 1e8),
    lost=st.integers(1, 100),
)
def test_any_prior_survives_its_file_and_no_truncated_file_opens(shapes, rank, scale, lost):
    prior = random_prior(shapes, rank).rescale(scale)
    with tempfile.TemporaryDirectory() as folder:
        prior.save(path := Path(folder) / "p.safetensors")
        assert bt.load_prior(path).fingerprint == prior.fingerprint
        path.with_name("cut").write_bytes(path.read_bytes()[:-lost])
        with pytest.raises(ValueError, match="truncated"):
            bt.load_prior(path.with_name("cut"))


def two_layers(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 4))


def wander(swag, count=3, seed=0):
    torch.manual_seed(seed)
    for _ in range(count):
        for weight in swag.net.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        swag.collect()
    return swag


def compiled(net):
    return torch.compile(net, backend="eager")


WRAPPERS = {
    "parallel": nn.DataParallel,
    "compiled": compiled,
    "both": lambda net: compiled(nn.DataParallel(net)),
    "one part": lambda net: nn.Sequential(compiled(net[0]), *net[1:]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("learned_wrapped", [False, True])
def test_a_prior_crosses_wrappers_in_either_direction(wrapper, learned_wrapped):
    def outcome(source, target):
        prior = wander(bt.SWAG(source, rank=2)).prior()
        source.load_state_dict(prior.state_dict())
        target.load_state_dict(prior.named_like(target).state_dict())
        optimizer = bt.SGHMC(target.named_parameters(), prior, num_data=8, seed=0)
        for weight in target.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        return flat(target.state_dict()), prior.log_prob(dict(target.named_parameters()))

    nets = [two_layers(0), two_layers(1)]
    nets[not learned_wrapped] = WRAPPERS[wrapper](nets[not learned_wrapped])
    torch.testing.assert_close(
        outcome(*nets), outcome(two_layers(0), two_layers(1)), rtol=0, atol=0
    )


def test_a_child_called_module_is_not_taken_for_a_wrapper():
    prior = bt.GaussianPrior({"bias": torch.zeros(1), "module.bias": torch.ones(1)}, 1.0)
    assert prior.named_like(prior.mean) is prior
    with pytest.raises(ValueError, match="'bias' matches no"):
        prior.log_prob({"module.bias": torch.ones(1)})


@pytest.mark.parametrize("kind", ["swag", "isotropic", "by hand"])
def test_the_state_dict_loads_into_a_tied_network(kind, tmp_path):
    source, target = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    for net in (source, target):
        net[1].weight = net[0].weight
    prior = {
        "swag": lambda: wander(bt.SWAG(source)).prior(),
        "isotropic": lambda: bt.GaussianPrior.isotropic(source),
        "by hand": lambda: bt.GaussianPrior(dict(source.named_parameters()), 1).named_like(source),
    }[kind]()
    prior.save(tmp_path / "p.safetensors")
    opened = bt.load_prior(tmp_path / "p.safetensors")
    target.load_state_dict(opened.state_dict())
    assert torch.equal(target[1].weight, prior.mean["0.weight"])
    assert opened.size == 16 + 4 + 4 and not opened.buffers
    wrapped = nn.DataParallel(target)
    wrapped.load_state_dict(opened.named_like(wrapped.state_dict()).state_dict())


def test_every_part_goes_to_the_means_device():
    mean = {"w": torch.zeros(3, device="meta")}
    for variance in (0.1, {"w": torch.tensor(0.1)}, {"w": torch.ones(3)}):
        block = as_blocks(mean, variance, {"w": torch.ones(2, 3)})["w"]
        assert all(piece.is_meta for piece in next(block.pieces(2, block.mean)))


def test_a_swag_state_is_a_copy_that_resumes_exactly():
    first = wander(bt.SWAG(two_layers(), rank=2))
    state, weights = first.state_dict(), copy.deepcopy(first.net.state_dict())
    second = wander(bt.SWAG(nn.DataParallel(two_layers(1)), rank=4))
    lent = second.prior("pretrained")
    before = flat(lent.mean), dense(lent)
    wanted = wander(first, seed=1).prior()
    for _ in range(2):  # neither collector's going on may change the state
        second.load_state_dict(state)
        second.net.module.load_state_dict(weights)
        found = wander(second, seed=1).prior()
        assert found.named_like(first.net).fingerprint == wanted.fingerprint
    torch.testing.assert_close((flat(lent.mean), dense(lent)), before, rtol=0, atol=0)


def test_a_swag_state_costs_no_memory_until_collecting_goes_on():
    swag = wander(bt.SWAG(two_layers()))
    one, other = swag.state_dict(), swag.state_dict()
    assert one["_deviations"]["0.weight"] is other["_deviations"]["0.weight"]


def test_a_swag_state_of_the_last_release_loads():
    old = {"rank": 0, "count": 2, "_start_buffers": {}, "_lent": False}
    parts = {"_start": [1.0], "_mean": [0.5], "_squares": [8.0]}
    old |= {part: {"w": torch.tensor(values)} for part, values in parts.items()}
    swag = bt.SWAG(nn.ParameterDict({"w": torch.zeros(1)}))
    swag.load_state_dict(old | {"_deviations": {"w": torch.zeros(0, 1)}})
    assert (swag.prior().mean["w"], swag.prior().variance["w"]) == (1.5, 4)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: two_layers(width=5), "'0.weight' is \\(5, 4\\)"),
        (lambda: two_layers()[:1], "is not in it"),
        (lambda: two_layers().append(nn.Linear(4, 4)), "'3.weight' matches no"),
    ],
)
def test_another_networks_swag_state_is_refused(other, message):
    swag = wander(bt.SWAG(two_layers()))
    before = swag.prior().fingerprint
    with pytest.raises(ValueError, match=f"another network.*{message}"):
        swag.load_state_dict(bt.SWAG(other()).state_dict())
    with pytest.raises(ValueError, match="not from SWAG"):
        swag.load_state_dict(swag.net.state_dict())
    assert swag.prior().fingerprint == before


def test_swag_warns_of_16_bit_weights():
    with pytest.warns(UserWarning, match="float32"):
        bt.SWAG(two_layers().bfloat16())
