"""`learn_prior` and `transfer` on a user's own network and DataLoaders."""

import copy
import json
import random
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import bayes_transfer as bt

PIXELS, DIGITS = (torch.tensor(part) for part in load_digits(return_X_y=True))
PIXELS = PIXELS.float() / 16
QUICK = {"scale": 1.0, "epochs": 1, "device": "cpu"}


def task(digits, rows):
    chosen = torch.isin(DIGITS, torch.tensor(digits))
    return TensorDataset(PIXELS[chosen][rows], DIGITS[chosen][rows] - digits[0])


OLD, OLD_TEST = task(range(5), slice(600)), task(range(5), slice(600, None))
NEW, NEW_TEST = task(range(5, 10), slice(120)), task(range(5, 10), slice(120, None))


def network(outputs=5):
    body = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8), nn.Tanh())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(8, outputs)))


def with_head(net, head):
    net = copy.deepcopy(net)
    net.head = nn.Linear(8, head) if isinstance(head, int) else head
    return net


def error(net, dataset):
    x, y = dataset.tensors
    return float((net(x).argmax(1) != y).float().mean())


def same(first, second):
    return all(torch.equal(v, second.state_dict()[k]) for k, v in first.state_dict().items())


@pytest.fixture(scope="module")
def source():
    torch.manual_seed(0)
    net = network()
    optimizer = torch.optim.Adam(net.parameters(), 0.01, weight_decay=1e-3)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(net(OLD.tensors[0]), OLD.tensors[1]).backward()
        optimizer.step()
    return net


@pytest.fixture(scope="module")
def prior(source):
    return bt.learn_prior(source, DataLoader(OLD, 32), device="cpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def kl(source, net):
    x = OLD_TEST.tensors[0]
    after, before = (source.head(each.body(x)).log_softmax(1).detach() for each in (net, source))
    return float(F.kl_div(after, before, reduction="batchmean", log_target=True))


def test_auto_learns_the_new_task_and_keeps_more_than_a_weak_prior(source, prior):
    net, loader = with_head(source, 5), DataLoader(NEW, 32)
    before = copy.deepcopy(net)
    chosen = bt.transfer(net, loader, prior, lr=0.01)
    weak, frozen = (bt.transfer(net, loader, prior, lr=0.01, scale=s).module for s in (1e6, 1e-6))
    assert same(net, before) and net.training and not chosen.module.training
    assert error(chosen.module, NEW_TEST) < error(frozen, NEW_TEST) - 0.1
    assert error(chosen.module, NEW_TEST) < error(weak, NEW_TEST) + 0.03
    assert kl(source, chosen.module) < 0.7 * kl(source, weak)
    curve = chosen.curve.set_index("scale")
    good = curve.nll - curve.nll.min() <= curve.standard_error.clip(0.02)
    assert chosen.scale == good.idxmax() > curve.index.min()
    assert len(chosen.plot().axes) == 3


def test_a_chain_of_tasks_keeps_the_earlier_ones(source, prior):
    options = {"lr": 0.01, "scale": 30.0}
    first = bt.transfer(
        with_head(source, 3), DataLoader(task([5, 6, 7], slice(200)), 32), prior, **options
    )
    last, test = DataLoader(task([8, 9], slice(200)), 32), task([5, 6, 7], slice(200, None))

    def forgotten(given, scale):
        net = bt.transfer(with_head(first.module, 2), last, given, lr=0.01, scale=scale).module
        logs = [
            first.module.head(each.body(test.tensors[0])).log_softmax(1)
            for each in (net, first.module)
        ]
        return float(F.kl_div(*logs, reduction="batchmean", log_target=True).detach())

    assert first.prior().info["tasks"] == 2
    assert forgotten(first.prior(), 1.0) < forgotten(first.prior(), 1e6) / 10


@pytest.mark.parametrize("kind", ["kfac", "laplace", "low rank"])
def test_the_next_priors_precision_adds_the_new_fisher(kind):
    """With one input at a time and one output, the Fisher has no noise: it is Σ xxᵀ / σ²."""
    net, x = nn.Linear(3, 1, bias=False), torch.randn(12, 3)
    loader = DataLoader(TensorDataset(x, torch.randn(12)), 1)
    if kind == "low rank":
        given = bt.GaussianPrior(
            dict(net.named_parameters()), 0.3, {"weight": torch.randn(2, 1, 3)}
        )
    else:
        given = bt.learn_prior(
            net, DataLoader(torch.randn(9, 3), 1), method=kind, parameters="*", weight_decay=0.1
        )
    posterior = bt.transfer(net, loader, given, scale=2.0, epochs=1)
    fisher = x.T @ x / posterior.record["likelihood_std"][0] ** 2
    offset, after = torch.randn(1, 3), posterior.prior()
    added = offset @ (fisher if kind == "kfac" else fisher.diag().diag())
    wanted = given.precision({"weight": offset})["weight"] / 2 + added
    torch.testing.assert_close(
        after.precision({"weight": offset})["weight"], wanted, rtol=1e-3, atol=1e-3
    )
    assert torch.equal(after.mean["weight"], posterior.module.weight)


@pytest.fixture
def conjugate():
    net, x = nn.Linear(3, 1, bias=False), torch.randn(30, 3)
    y = x @ torch.tensor([1.0, -1.0, 0.5]) + torch.randn(30)
    given = bt.learn_prior(net, DataLoader(torch.randn(20, 3) + 1, 1), parameters="*")
    precision = (
        given.precision({"weight": torch.eye(3)[:1]}),
        given.precision({"weight": torch.eye(3)[1:2]}),
        given.precision({"weight": torch.eye(3)[2:]}),
    )
    return net, x, y, given, torch.cat([row["weight"] for row in precision])


@pytest.mark.parametrize("inference", ["map", "sghmc", "sgld"])
def test_a_linear_model_has_its_analytic_posterior(conjugate, inference):
    net, x, y, given, before = conjugate
    options = {"samples": 300, "temperature": 1.0, "epochs": 400, "lr": 0.05, "scale": 1.0}
    posterior = bt.transfer(
        net,
        [(x, y)],
        given,
        inference=inference,
        **options | {"epochs": 400 if inference == "map" else 3000},
    )
    noise = posterior.record["likelihood_std"][0] ** 2
    covariance = (before + x.T @ x / noise).inverse()
    mean = covariance @ (before @ net.weight[0].detach() + x.T @ y / noise)
    draws = torch.cat([sample["weight"] for sample in posterior.samples])
    white = torch.linalg.solve(torch.linalg.cholesky(covariance), (draws - mean).T)
    assert white.mean(1).abs().max() < (1e-3 if inference == "map" else 0.5)
    assert inference == "map" or 0.7 < white.var(1).mean() < 1.3


def test_the_marginal_likelihood_finds_its_analytic_peak():
    net, x = nn.Linear(20, 1, bias=False), torch.randn(200, 20)
    given = bt.learn_prior(net, DataLoader(torch.randn(400, 20), 8), parameters="*")
    y = (x @ given.rescale(30).sample()["weight"][0]) + torch.randn(200)
    posterior = bt.transfer(
        net, DataLoader(TensorDataset(x, y), 50), given, scale="marglik", lr=0.05, epochs=100
    )
    rows = [given.precision({"weight": unit[None]})["weight"] for unit in torch.eye(20)]
    spread, noise = (
        x @ torch.cat(rows).inverse() @ x.T,
        posterior.record["likelihood_std"][0] ** 2 * torch.eye(200),
    )
    scales = np.logspace(-1, 3, 41)
    evidence = [
        torch.distributions.MultivariateNormal(
            net(x)[:, 0].detach(), s * (spread + spread.T) / 2 + noise
        ).log_prob(y)
        for s in scales
    ]
    assert 0.6 < posterior.scale / scales[np.argmax(evidence)] < 1.6


@pytest.mark.parametrize("unit", [1e-3, 1e5])
def test_regression_works_in_any_units_with_honest_spread(source, prior, unit):
    x = PIXELS[:700]
    y = unit * (100 + x[:, :32].sum(1) + 0.3 * torch.randn(700))
    posterior = bt.transfer(
        with_head(source, 1),
        DataLoader(TensorDataset(x[:400], y[:400]), 32),
        prior,
        lr=0.01,
        scale=[10, 1000],
    )
    found = posterior.predict(x[400:])
    misses = found.values - y[400:].numpy()
    assert misses.std() < 0.6 * float(y.std())
    assert 0.6 < np.sqrt((misses**2).mean()) / found.std.mean() < 1.6


def test_a_yes_or_no_output_is_asked_about_and_then_learned(source, prior):
    x, y = NEW.tensors[0], (NEW.tensors[1] == 1).float()
    loader, net = DataLoader(TensorDataset(x, y), 32), with_head(source, 1)
    with pytest.raises(ValueError, match="task='multilabel'"):
        bt.transfer(net, loader, prior)
    found = bt.transfer(net, loader, prior, task="multilabel", scale=100.0, lr=0.01).predict(x)
    assert (found.labels[:, 0] == y.numpy()).mean() > 0.95


@pytest.mark.parametrize("method", ["kfac", "laplace", "swag"])
def test_a_prior_holds_what_it_covers_and_knows_the_rest(source, method, tmp_path):
    before = copy.deepcopy(source)
    given = bt.learn_prior(
        source, DataLoader(OLD, 32), method=method, parameters="body.2.*", out=tmp_path / "p"
    )
    assert same(source, before) and list(bt.load_prior(tmp_path / "p").state_dict()) == [
        "body.2.weight",
        "body.2.bias",
    ]
    trained = bt.transfer(with_head(source, 5), DataLoader(NEW, 32), tmp_path / "p", **QUICK).module
    assert same(trained.body[0], source.body[0]) and not same(trained.body[2], source.body[2])
    for use in (given.load_into, lambda net: bt.transfer(net, DataLoader(NEW, 32), given)):
        with pytest.raises(ValueError, match=r"learned with other values of body\.0\.weight"):
            use(network())


def test_select_narrows_a_prior(source, prior):
    narrow = prior.select("body.2")
    trained = bt.transfer(with_head(source, 5), DataLoader(NEW, 32), narrow, **QUICK).module
    assert same(trained.body[0], source.body[0]) and narrow.size == 33 * 8
    with pytest.raises(ValueError, match="No parameter matches 'layer4'"):
        prior.select("layer4")


def test_no_prior_overwrites_a_new_head(source):
    swag = bt.SWAG(source, names=["body.0.weight"])
    swag.collect(), swag.collect()
    net = with_head(source, 5)
    head = copy.deepcopy(net.head)
    net.load_state_dict(swag.prior().state_dict(), strict=False)
    assert same(net.head, head)
    whole = bt.learn_prior(source, DataLoader(OLD, 32), parameters="*")
    net.head.requires_grad_(False)
    assert same(bt.transfer(net, DataLoader(NEW, 32), whole, **QUICK).module.head, head)
    assert "head.weight" in bt.transfer(source, DataLoader(OLD, 32), whole, **QUICK).prior().mean


class Keywords(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.body, self.head = net.body, net.head

    def forward(self, left, right):
        return SimpleNamespace(logits=self.head(self.body(torch.cat([left, right], 1))))


def test_dicts_tuples_and_logits_give_the_same_result(source, prior):
    net = with_head(source, 5)
    wanted = bt.transfer(net, DataLoader(NEW, 32), prior, **QUICK).module
    dicts = [{"left": x[:32], "right": x[32:], "labels": y, "id": 7, "path": "a"} for x, y in NEW]
    cases = [(Keywords(net), dicts), (Keywords(net), [((x[:32], x[32:]), y) for x, y in NEW])]
    for module, dataset in [*cases, (net, [{"image": x, "label": y} for x, y in NEW])]:
        assert same(bt.transfer(module, DataLoader(dataset, 32), prior, **QUICK).module, wanted)
    wrapped = bt.transfer(nn.DataParallel(net), DataLoader(NEW, 32), prior, **QUICK).module
    assert same(wrapped.module, wanted)


def test_only_the_samplers_examples_train_and_predictions_keep_their_order(source, prior):
    x, y = NEW.tensors
    poisoned = TensorDataset(torch.cat([x, x * torch.nan]), y.repeat(2))
    loader = DataLoader(poisoned, 32, sampler=data.SubsetRandomSampler(range(120)))
    posterior = bt.transfer(with_head(source, 5), loader, prior, **QUICK)
    found = posterior.predict(DataLoader(NEW, 7, shuffle=True, drop_last=True))
    np.testing.assert_allclose(found.probs, posterior.module(x).softmax(1).detach(), atol=1e-6)


def test_a_stream_trains_and_an_endless_one_is_refused(source, prior):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(NEW)

    posterior = bt.transfer(
        with_head(source, 5), DataLoader(Stream(), 32), prior, scale=[1, 100], lr=0.01
    )
    assert error(posterior.module, NEW_TEST) < 0.25
    with pytest.raises(MemoryError, match="cannot be indexed"):
        bt.transfer(source, iter(lambda: NEW[:1], None), prior)


class Noisy(data.Dataset):
    """Augments by all three global generators, and can be made to fail after some reads."""

    def __init__(self, reads=10**9):
        self.reads = reads

    def __len__(self):
        return len(NEW)

    def __getitem__(self, index):
        self.reads -= 1
        if self.reads < 0:
            raise InterruptedError
        x, y = NEW[index]
        return x + 0.01 * (torch.randn(64) + np.random.rand() + random.random()), y


@pytest.mark.parametrize(
    "options", [{"scale": [1, 10], "inference": "sghmc", "samples": 2}, {"scale": "marglik"}]
)
def test_a_stopped_job_resumes_to_the_same_weights(source, prior, tmp_path, options):
    def run(dataset, name):
        net = with_head(source, 5)  # another random head each time, as after a restart
        return bt.transfer(
            net,
            DataLoader(dataset, 32),
            prior,
            epochs=6,
            out=tmp_path / name,
            checkpoint_every=0,
            **options,
        )

    wanted = run(counted := Noisy(), "whole")
    total = 10**9 - counted.reads
    with pytest.raises(InterruptedError):
        run(Noisy(total - 400), "stopped")
    resumed = run(Noisy(1300), "stopped")
    assert total > 2000 and same(resumed.module, wanted.module) and resumed.scale == wanted.scale
    assert same(run(Noisy(300), "stopped").module, wanted.module)
    with pytest.raises(FileExistsError, match="would be lost"):
        run(NEW, "stopped")


def test_a_stopped_fisher_resumes_to_the_same_prior(source, tmp_path):
    def run(dataset, **options):
        return bt.learn_prior(source, DataLoader(dataset, 10), checkpoint_every=0, **options)

    with pytest.raises(InterruptedError):
        run(Noisy(220), out=tmp_path / "p")
    assert run(Noisy(180), out=tmp_path / "p").fingerprint == run(Noisy()).fingerprint


@pytest.mark.parametrize("method", ["kfac", "swag"])
def test_a_saved_posterior_predicts_and_hands_on_the_same(source, method, tmp_path):
    net, given = (
        with_head(source, 5),
        bt.learn_prior(source, DataLoader(OLD, 32), method=method, parameters="body.2"),
    )
    posterior = bt.transfer(net, DataLoader(NEW, 32), given, inference="sgld", samples=3, **QUICK)
    posterior.save(path := tmp_path / "posterior.safetensors")
    loaded, x = bt.load_posterior(path, with_head(source, 5)), NEW.tensors[0]
    np.testing.assert_array_equal(loaded.predict(x).probs, posterior.predict(x).probs)
    assert loaded.prior().fingerprint == posterior.prior().fingerprint
    assert loaded.predict(x).mutual_information.max() > 0
    for other in (network(), with_head(source, 4)):
        with pytest.raises(ValueError, match="does not fit this network"):
            bt.load_posterior(path, other)
    for wrong in (bt.load, bt.load_prior):
        with pytest.raises(ValueError, match="load_posterior"):
            wrong(path)


class Cosine(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.w = copy.deepcopy(body), nn.Parameter(torch.randn(5, 8))

    def forward(self, x):
        return 10 * F.normalize(self.body(x)) @ F.normalize(self.w).T


HEADS = {
    "no bias": lambda: nn.Linear(8, 5, bias=False),
    "log softmax": lambda: nn.Sequential(nn.Linear(8, 5), nn.LogSoftmax(1)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 5)),
    "two layers": lambda: nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 5)),
    "cosine": None,
}


@pytest.mark.parametrize("kind", HEADS)
def test_any_head_is_found_left_out_of_the_prior_and_trained(source, prior, kind):
    def made():
        return with_head(source, HEADS[kind]()) if HEADS[kind] else Cosine(source.body)

    given = bt.learn_prior(made(), DataLoader(OLD, 32))
    tuned, usual = (
        bt.transfer(net, DataLoader(NEW, 32), each, scale=1e-6)
        for net, each in ((made(), given), (with_head(source, 5), prior))
    )
    assert list(tuned.prior().mean) == list(prior.mean) and kl(source, tuned.module) < 1e-3
    assert error(tuned.module, NEW_TEST) < error(usual.module, NEW_TEST) + 0.08


def test_a_head_that_is_kept_stays_under_the_prior_along_a_chain(source):
    whole = bt.learn_prior(source, DataLoader(OLD, 32), parameters="*")
    two = DataLoader(task([0, 1], slice(60)), 32)
    first = bt.transfer(source, two, whole, **QUICK)
    second = bt.transfer(source, two, first.prior().select("head", "body.0"), **QUICK)
    assert error(second.module, OLD_TEST) < error(source, OLD_TEST) + 0.05
    assert same(second.module.body[2], first.module.body[2])


def test_an_isotropic_prior_does_not_hold_a_random_head(source):
    net = with_head(source, 5)
    posterior = bt.transfer(net, DataLoader(NEW, 32), bt.GaussianPrior.isotropic(net), **QUICK)
    assert not any(name.startswith("head") for name in posterior.prior().mean)


def test_a_loaders_own_iteration_is_honoured(source, prior):
    class Scaling(DataLoader):
        def __iter__(self):
            return ((x / 255, y) for x, y in super().__iter__())

    raw = TensorDataset(NEW.tensors[0] * 255, NEW.tensors[1])
    posterior = bt.transfer(with_head(source, 5), Scaling(raw, 32), prior, scale=10, lr=0.01)
    assert error(posterior.module, NEW_TEST) < 0.25


def test_16_bit_weights_train_in_float32(source):
    short = copy.deepcopy(source).bfloat16()
    found = []
    for net in (short, copy.deepcopy(short).float()):
        x = NEW.tensors[0].bfloat16().to(net.head.weight.dtype)
        loader = DataLoader(TensorDataset(x, NEW.tensors[1]), 32)
        found.append(bt.transfer(net, loader, bt.learn_prior(net, loader), **QUICK).module)
    assert same(found[0], found[1].bfloat16())


def test_frozen_weights_that_the_prior_set_are_saved(source, prior, tmp_path):
    first = bt.transfer(net := with_head(source, 5), DataLoader(NEW, 32), prior, **QUICK)
    net.body[0].requires_grad_(False)
    second = bt.transfer(net, DataLoader(NEW, 32), first.prior(), out=tmp_path / "p", **QUICK)
    assert same(bt.load_posterior(tmp_path / "p", net).module, second.module)


def test_batchnorm_statistics_stay_the_sources():
    net = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 5))
    net(OLD.tensors[0])
    trained = bt.transfer(
        net, DataLoader(NEW, 32), bt.learn_prior(net, DataLoader(OLD, 32)), **QUICK
    )
    assert torch.equal(trained.module[1].running_mean, net[1].running_mean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loader": NEW}, "Pass a DataLoader"),
        ({"loader": DataLoader(NEW.tensors[0], 8)}, "no targets"),
        ({"loader": DataLoader(TensorDataset(PIXELS, DIGITS), 8)}, "labels run from 0 to 9"),
        ({"loader": DataLoader(TensorDataset(PIXELS, DIGITS, DIGITS), 8)}, "3 parts"),
        ({"loader": DataLoader([(PIXELS[0], "five")])}, "must be tensors"),
        ({"loader": DataLoader(task([5, 6], slice(2)))}, "Too few examples"),
        (
            {
                "net": nn.Sequential(
                    OrderedDict(
                        body=network().body, head=nn.Sequential(nn.Linear(8, 5), nn.Softmax(1))
                    )
                )
            },
            "returns logits",
        ),
        ({"scale": -1}, "scale"),
        ({"scale": "grid"}, "marglik"),
        ({"inference": "hmc"}, "sghmc"),
        ({"scale": 1, "val": DataLoader(NEW)}, "val= is for choosing"),
        ({"prior": None}, "learn_prior"),
        ({"out": __file__}, "would be lost"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(source, prior, change, message):
    arguments = {"net": source, "loader": DataLoader(NEW, 32), "prior": prior} | change
    with pytest.raises((ValueError, TypeError, FileExistsError), match=message):
        bt.transfer(**arguments)


def test_stored_priors_and_posteriors_open_whole():
    folder = Path(__file__).parent / "stored"
    wanted = json.loads((folder / "transfer-1.json").read_text())
    net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    prior = bt.load_prior(folder / "kronecker-prior-1.safetensors")
    posterior = bt.load_posterior(folder / "posterior-1.safetensors", net)
    np.testing.assert_allclose(posterior.predict(torch.eye(4)).probs, wanted["probs"], atol=1e-5)
    ones = {name: torch.ones_like(mean) for name, mean in prior.mean.items()}
    penalties = [float(each.penalty(ones)) for each in (prior, posterior.prior())]
    assert penalties == pytest.approx(wanted["penalties"], rel=1e-4)
    assert len(posterior.samples) == 2 and list(posterior.curve.scale) == [1, 10]
