"""`make check-gpu`: is the GPU right, and how fast is a step? It writes outputs/kept/gpu.json."""

import json
import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch
from torch.nn import functional as F

from bayes_transfer import SGHMC
from bayes_transfer.methods.records import versions
from bayes_transfer.models.state import TASKS
from bayes_transfer.networks.hardware import Hardware, choose
from bayes_transfer.utils.files import write_text
from benchmarks import device_checks
from benchmarks.common import in_turns, synthetic_prior
from benchmarks.update import host_time

RECORD = Path("outputs/kept/gpu.json")
TARGETS = {
    "prior and update, ms": 1.0,
    "SGHMC step / SGD step": 1.05,
    "SGHMC on the host, ms": 0.3,
}  # on an H100


def step_times(hardware: Hardware, batch: int, repeats: int) -> dict[str, float]:
    """For ResNet-50 at 224 px and rank 5. Steps run back to back, as they do in training."""
    net = timm.create_model("resnet50", num_classes=0)
    prior = synthetic_prior(net, 5)
    hardware.place(net)
    images = torch.randn(batch, 3, 224, 224).to(hardware.device, memory_format=torch.channels_last)
    labels = torch.arange(batch, device=hardware.device)
    sgd = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    ours = SGHMC(net.named_parameters(), prior, 1e-3, num_data=1000, temperature=1e-4)

    def steps(optimizer: torch.optim.Optimizer, whole: bool = True) -> None:
        for _ in range(repeats):
            if whole:
                net.zero_grad()
                with hardware.autocast():
                    F.cross_entropy(net(images), labels).backward()
            optimizer.step()

    work = {"SGD step": partial(steps, sgd), "SGHMC step": partial(steps, ours)}
    times = in_turns(work | {"prior and update": partial(steps, ours, False)}, rounds=3)
    ratio = {"SGHMC step / SGD step": times["SGHMC step"] / times["SGD step"]}
    return {f"{name}, ms": 1000 * each / repeats for name, each in times.items()} | ratio


def _fused_in_use(device: torch.device) -> bool:
    from bayes_transfer.sampling import fused_cuda

    assert fused_cuda.works_on(device), "the optimizers fall back to the plain step"
    return True


def _outcome(check: Callable[[], object]) -> dict[str, object]:
    try:
        return {"result": "passed", "found": check()}
    except ImportError as error:
        return {"result": "skipped", "found": str(error)}
    except Exception as error:  # the other checks should still be heard
        return {"result": "failed", "found": repr(error)}


def main(device: str = "cuda", record: Path = RECORD) -> int:
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    started, hardware = time.monotonic(), choose(device)
    checks: dict[str, Callable[[], object]] = {}
    if on_gpu := hardware.device.type == "cuda":
        checks["the fused kernels are in use"] = partial(_fused_in_use, hardware.device)
        checks["a step in a CUDA graph"] = partial(device_checks.graphed_step, device)
    checks["Kronecker prior and transfer"] = partial(device_checks.kronecker_transfer, device)
    checks["a passing blow-up"] = partial(device_checks.passing_blow_up, device)
    checks["host time of a step"] = partial(host_time, device)
    checks["fused against plain"] = partial(device_checks.fused_against_plain, device)
    checks["conjugate posterior"] = partial(device_checks.conjugate_posterior, device)
    checks |= {k: partial(device_checks.fit_with_a_resume, k, device) for k in device_checks.FITS}
    checks |= {f"{k}, updated": partial(device_checks.second_week, k, device) for k in TASKS}
    checks["step times"] = partial(step_times, hardware, *((128, 20) if on_gpu else (2, 1)))
    outcomes = {}
    for name, check in checks.items():
        outcomes[name] = _outcome(check)
        print(f"{name}: {outcomes[name]['result']}, {outcomes[name]['found']}", flush=True)
    setting = {"device": hardware.describe(), "versions": versions()}
    content = {"checks": outcomes, "targets": TARGETS, "seconds": round(time.monotonic() - started)}
    write_text(record, json.dumps(content | setting, indent=1) + "\n")
    print(f"The targets on an H100 are {TARGETS}. Wrote {record}")
    return int(any(outcome["result"] == "failed" for outcome in outcomes.values()))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here. `make test` runs these checks on a pretend device.")
    sys.exit(main())
