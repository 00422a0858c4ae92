"""Real kills, damaged checkpoints, failing writes, and one run over two processes."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import victim
from helpers import TinyNet, free_port

import bayes_transfer as bt

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture(scope="module")
def kill():
    """Runs a case once for each (signal, step, checkpoint interval), and gives how each ended."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
            yield lambda case, photos, out, *ends: parent.submit(
                victim.lives, case, photos / "train", out, ends
            ).result()


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def finish(case, photos, out, **changes):
    with victim.counting() as made:
        return victim.run(case, photos / "train", out, **changes), len(made)


@pytest.mark.parametrize("case", [*victim.FITS, "default", *victim.PRIORS])
def test_a_run_killed_again_and_again_ends_exactly_as_an_uninterrupted_one(
    kill, case, photos, tmp_path
):
    wanted, total = finish(case, photos, None)
    # With an hour between checkpoints, only SIGTERM itself can have saved one.
    lives = [("SIGKILL", 4, 0), ("SIGTERM", 4, 3600), ("SIGKILL", 6, 0)]
    lives += [("SIGTERM", 8, 3600), ("SIGKILL", 7, 0)] if case not in victim.PRIORS else []
    assert kill(case, photos, tmp_path / "out", *lives) == [
        -9 if n == "SIGKILL" else -15 for n, *_ in lives
    ]
    found, left = finish(case, photos, tmp_path / "out")
    victim.assert_same(found, wanted)
    assert left < total
    if case not in ("marglik", "swag"):  # these make batches outside the steps too
        assert left == total - sum(step - (name == "SIGKILL") for name, step, _ in lives)
    assert not list(tmp_path.rglob("*.pt"))

    again, work = finish(case, photos, tmp_path / "out")
    victim.assert_same(again, wanted)
    assert work == 0 and finish(case, photos, tmp_path / "out", seed=1)[1] == total


def test_a_truncated_checkpoint_costs_only_its_own_run(kill, photos, tmp_path):
    wanted, total = finish("grid", photos, None)
    kill("grid", photos, tmp_path, ("SIGKILL", 13, 0))
    (checkpoint,) = tmp_path.rglob("state.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-200])
    with pytest.warns(UserWarning, match="damaged"):
        found, left = finish("grid", photos, tmp_path)
    assert found == wanted and left == total - 8


@pytest.mark.parametrize(("case", "pattern"), [("elbo", "out/sample-*"), ("laplace", "out")])
def test_a_damaged_result_is_made_again(case, pattern, photos, tmp_path):
    first = finish(case, photos, tmp_path / "out")[1]
    path = next(tmp_path.glob(pattern))
    path.write_bytes(path.read_bytes()[:-9])
    assert finish(case, photos, tmp_path / "out")[1] == first
    assert finish(case, photos, tmp_path / "out")[1] == 0


@pytest.fixture
def file_limit():
    """Writes past the limit fail as they would on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size=before[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_failing_writes_lose_nothing(photos, tmp_path, file_limit, capsys):
    wanted, _ = finish("grid", photos, tmp_path / "whole")
    saved = (tmp_path / "whole" / "model.json").read_bytes()
    file_limit(len(saved) + 200)  # room for all but a checkpoint
    with pytest.warns(UserWarning, match="Could not write"):
        assert finish("grid", photos, tmp_path / "tight", checkpoint_every=0)[0] == wanted
    file_limit(100)
    with pytest.raises(OSError, match="Cannot write"):
        finish("grid", photos, tmp_path / "whole", seed=1)
    file_limit()
    assert (tmp_path / "whole" / "model.json").read_bytes() == saved
    assert finish("grid", photos, tmp_path / "whole") == (wanted, 0)


def test_changed_code_in_a_users_module_is_a_changed_run(photos, tiny, tmp_path, monkeypatch):
    first = bt.fit(photos / "train", out=tmp_path, **tiny).record["key"]
    monkeypatch.setattr(TinyNet, "forward", lambda self, x: self.fc(self.conv(x).mean((2, 3))))
    assert bt.fit(photos / "train", out=tmp_path, **tiny).record["key"] != first


def test_under_torchrun_the_ranks_see_different_images_and_keep_identical_weights(photos, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    script = [HERE / "ranks_script.py", photos / "train", tmp_path]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    subprocess.run([*launch, *loopback, *script], check=True, timeout=300, env=environment)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    (sizes, images, weights), (_, other_images, other_weights) = (
        zip(*rank["seen"], strict=True) for rank in (first, second)
    )
    assert set(sizes) == {4} and not set(images) & set(other_images)
    assert weights == other_weights and len(set(weights)) > 30
    assert first["own"] == second["own"]
    saved = bt.load(tmp_path / "model", backbone=TinyNet(), device="cpu").predict(photos / "train")
    assert first["probs"] == second["probs"] and np.allclose(saved.probs, first["probs"])


def test_distributed_needs_a_launcher_and_a_folder(photos, tiny, tmp_path):
    with pytest.raises(ValueError, match="needs out="):
        bt.fit(photos / "train", distributed=True, **tiny)
    with pytest.raises(ValueError, match="torchrun"):
        bt.fit(photos / "train", distributed=True, out=tmp_path, **tiny)
