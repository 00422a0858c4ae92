"""The fused kernels against the plain step, and their noise."""

import copy
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import flat, parameters_at, random_prior
from scipy import stats

import bayes_transfer as bt
from bayes_transfer import sgmcmc
from bayes_transfer.sampling import fused_cpu, fused_cuda, plan, step
from bayes_transfer.sampling import optimizer as optimizer_module
from bayes_transfer.sampling.noise import BLOCK, normals, philox

needs_triton = pytest.mark.skipif(fused_cuda.triton is None, reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU here")


def terms(noise, lookahead, sizes, device="cpu"):
    """Each kind of tensor: full, isotropic, zero-mean, uncovered, without momentum."""
    torch.manual_seed(0)
    made = []
    for i, size in enumerate(sizes):
        w, g, m, mean = torch.randn(4, size, device=device)
        variance, factor = (
            10 ** (-8 * torch.rand(size, device=device)),
            torch.randn(3, size, device=device),
        )
        rates = step.Rates(2.0, 0.01, 1e-2, 0.2, 0.05, 0.01, 0.9, lookahead, noise)
        term = step.Term(w, g, m, mean, variance, factor, rates, i)
        absent = [
            (),
            ("variance",),
            ("mean", "factor"),
            ("mean", "variance", "factor"),
            ("momentum",),
        ]
        term = term._replace(**dict.fromkeys(absent[i % 5]))
        made.append(
            term._replace(rates=rates._replace(keep=0.0, lookahead=0.0)) if i % 5 == 4 else term
        )
    return made


def check_against_plain(backend, noise, lookahead, sizes, device="cpu"):
    ours = terms(noise, lookahead, sizes, device)
    plain = copy.deepcopy(ours)
    coupled = [t for t in ours if t.factor is not None]
    coupled[-1] = coupled[-1]._replace(grad=None)
    torch.testing.assert_close(
        backend.project(step.Tables(coupled), 3), sgmcmc._project(coupled, 3), rtol=1e-4, atol=1e-3
    )
    a, b = torch.randn(2, 3, dtype=torch.float64, device=device)
    backend.update(step.Tables(ours), a, b, 2**40 + 7)
    for found, wanted in zip(ours, plain, strict=True):
        xi = torch.from_numpy(normals(len(wanted.weight), 2**40 + 7, wanted.stream)).to(device)
        sgmcmc._move(wanted, a, b, xi)
        torch.testing.assert_close(found[:3], wanted[:3], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("lookahead", [0.0, 0.9])
@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_the_cpu_kernel_equals_the_plain_step(noise, lookahead):
    check_against_plain(fused_cpu, noise, lookahead, [600_001, 1, BLOCK, 70_000, 1025, 7])


def test_philox_gives_random123s_known_answers():
    pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]
    assert philox(*np.zeros(6, np.uint32)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox(*np.array(pi, np.uint32)) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_the_series_equal_box_muller():
    words = np.array([philox(*np.array([i, 0, 0, 0, 5, 0], np.uint32)) for i in range(BLOCK // 4)])
    u, angle = words.T.astype(np.uint32).reshape(2, -1)
    radius, angle = np.sqrt(-2 * np.log(((u >> 1) + 0.5) / 2**31)), angle / 2**32 * 2 * np.pi
    wanted = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
    np.testing.assert_allclose(normals(BLOCK, 5, 0), wanted, atol=1e-5)


def test_noise_is_gaussian_into_the_tails_and_independent():
    size = 2**22
    x = normals(size, 1, 0).astype(np.float64)
    assert stats.kstest(x[: 2**20], "norm").pvalue > 1e-3
    for edge in (2, 3, 4):
        assert (
            stats.binomtest(int((abs(x) > edge).sum()), size, 2 * stats.norm.sf(edge)).pvalue > 1e-3
        )
    others = [np.roll(x, lag) for lag in (1, BLOCK // 4, BLOCK // 2, BLOCK, fused_cpu.CHUNK)]
    for y in [*others, normals(size, 2, 0), normals(size, 1, 1), normals(size, 1 + 2**32, 0)]:
        assert abs(np.corrcoef(x, y)[0, 1]) < 4.5 / size**0.5
        assert abs(np.corrcoef(x**2, y**2)[0, 1]) < 4.5 / size**0.5


def large_optimizer():
    prior = random_prior({"a": (1_500_000,), "b": (100, 1000)}, 2, dtype=torch.float32)
    weights = parameters_at(prior.mean)
    for weight in weights.values():
        weight.grad = torch.randn_like(weight)
    return weights, bt.SGHMC(weights.items(), prior, num_data=10, seed=3)


def test_the_result_is_the_same_for_any_thread_count(monkeypatch):
    ends = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        weights, optimizer = large_optimizer()
        for _ in range(3):
            optimizer.step()
        ends.append(flat(weights))
    assert torch.equal(ends[0], ends[1]) and torch.equal(ends[0], ends[2])


def _transposed(net, _):
    net[0].weight.data = net[0].weight.data.T.contiguous().T


CHANGES = {
    "rate": lambda _, opt: opt.param_groups[1].update(lr=0.003),
    "decay": lambda _, opt: opt.param_groups[1].update(weight_decay=0.5),
    "damping": lambda _, opt: opt.param_groups[0].update(lr=0.05),
    "no momentum": lambda _, opt: opt.param_groups[0].update(momentum=0.0),
    "prior": lambda _, opt: setattr(opt, "prior", opt.prior.rescale(0.01)),
    "state cleared": lambda _, opt: opt.state.clear(),
    "state loaded": lambda _, opt: opt.load_state_dict(copy.deepcopy(opt.state_dict())),
    "frozen": lambda net, _: net[0].bias.requires_grad_(False),
    "new storage": lambda net, _: setattr(net[0].weight, "data", net[0].weight.data * 2),
    "new strides": _transposed,
    "new type": lambda net, _: net.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_fused_step_follows_a_change_between_steps(change):
    ends = []
    for fused in (True, False):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Linear(5, 2))
        prior = random_prior({"0.weight": (5, 5), "0.bias": (5,)}, 2, dtype=torch.float32)
        groups = [{"params": layer.named_parameters(str(i))} for i, layer in enumerate(net)]
        optimizer = bt.SGHMC(groups, prior, num_data=20, temperature=0, fused=fused)
        for number in range(6):
            if number == 3:
                CHANGES[change](net, optimizer)
            optimizer.zero_grad()
            net(torch.randn(4, 5).to(net[0].weight)).square().mean().backward()
            optimizer.step()
        ends.append(flat(dict(net.named_parameters())))
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)


def test_a_step_allocates_nothing_of_the_weights_size():
    _, optimizer = large_optimizer()
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < 300_000


def check_triton(device):
    for lookahead in (0.0, 0.9):
        check_against_plain(fused_cuda, 0.0, lookahead, [5000, 1, 2048, 300, 2049, 7], device)
    rates = step.Rates(1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0)
    zeros, none = torch.zeros(3, 20_000, device=device), torch.zeros(0, device=device)
    pure_noise = [step.Term(zeros[i], zeros[2], None, None, None, None, rates, i) for i in (0, 1)]
    fused_cuda.update(step.Tables(pure_noise), none, none, 2**50)
    assert stats.kstest(zeros[0].cpu(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(zeros[:2].cpu())[0, 1]) < 0.03
    assert fused_cuda.works_on(torch.device(device))


def check_capture():
    """What a graph would record, with the interpreter as the GPU and the recording pretended."""
    weight, recording = torch.nn.Parameter(torch.zeros(3000)), []
    prior = random_prior({"a": (3000,)}, 2, dtype=torch.float32)
    optimizer, weight.grad = bt.SGHMC([("a", weight)], prior, num_data=9), torch.ones(3000)
    plan._kernels = lambda _: fused_cuda
    for module in (fused_cuda, sgmcmc, optimizer_module):
        module.capturing = lambda _: bool(recording)
    recording.append(True)
    with pytest.raises(RuntimeError, match="ordinary step"):
        optimizer.step()
    pinned, ends = fused_cuda._pinned, []
    for seed in (0, 1):
        recording.clear()
        weight.data.zero_()
        twin, fused_cuda._pinned = bt.SGHMC([("a", weight)], prior, num_data=9, seed=0), pinned
        twin.step()
        recording.append(True)
        weight.grad, fused_cuda._pinned = torch.ones(3000), None  # a graph may allocate none
        torch.manual_seed(seed)
        twin.step()
        ends.append(weight.detach().clone())
    assert (ends[0] != ends[1]).float().mean() > 0.9, "a replay would repeat its noise"


@needs_triton
def test_the_cuda_kernels_equal_the_plain_step_in_tritons_interpreter():
    code = "import test_kernels; test_kernels.check_triton('cpu'); test_kernels.check_capture()"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parent, check=True
    )


@needs_triton
def test_the_cuda_kernels_compile_for_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    tables = {"chunks": "*i64", "addresses": "*i64", "rates": "*fp32"}
    rest = [{"out": "*fp64"}, {"shared": "*fp32", "key": "*i64"}]
    constants = {"rank": 5, "block": fused_cuda.BLOCK}
    for kernel, own in zip(fused_cuda.kernels(), rest, strict=True):
        signature = tables | own | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@needs_gpu
def test_on_a_gpu_the_step_is_right_and_never_waits():
    check_triton("cuda")
    prior = random_prior({"a": (5000,)}, 2, dtype=torch.float32)
    weights = parameters_at({"a": prior.mean["a"].cuda()})
    weights["a"].grad = torch.ones_like(weights["a"])
    optimizer = bt.SGHMC(weights.items(), prior, num_data=10)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
