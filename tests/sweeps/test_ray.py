"""A real cluster, which this file starts on loopback and stops again."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

import lab
from lab.errors import UnavailableError
from lab.progress import Progress
from lab.requests import Sweep
from tests.conftest import lacking

HEAD = """
import sys, ray
context = ray.init(
    address="local", num_cpus=1, include_dashboard=False, object_store_memory=80_000_000,
    _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], logging_level="ERROR", log_to_driver=False,
)
print(context["gcs_address"], flush=True)
sys.stdin.read()
"""
SWEEP = Sweep(
    base={"kind": "conv_bn_fold", "variants": ["folded"], "steps": 0, "height": 6, "width": 6},
    axes={"groups": [1, 3, 2]},
    arithmetics=["torch-fp32", "bf16-stochastic"],
    seeds=[0, 1],
)


@pytest.fixture
def loopback(monkeypatch, pytestconfig, tmp_path):
    if not find_spec("ray"):
        lacking("Ray is not installed")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on any system
    # Without this file Ray asks the clouds' metadata addresses where it runs, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))


@pytest.fixture
def cluster(loopback):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        psutil.Popen([sys.executable, "-c", HEAD, folder], **pipes) as head,
    ):
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, head
        head.stdin.close()  # it then stops the cluster's processes


def test_ray_gives_the_local_numbers_though_a_worker_is_killed(cluster, tmp_path):
    (address, head), killed = cluster, []

    def kill_once(done, *_):
        for process in head.children(recursive=True) if done > 0.1 and not killed else ():
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith("ray::_attempt"):
                    killed.append(process.pid)
                    os.kill(process.pid, 9)

    remote = lab.sweep(SWEEP, folder=tmp_path / "ray", ray=address, progress=Progress(kill_once))
    assert killed
    assert remote.to_dict() == lab.sweep(SWEEP, folder=tmp_path / "local", workers=1).to_dict()
    assert "of 12 cells, 4 failed to run, the first at groups 3" in remote.summary()


def test_an_address_with_no_cluster_is_refused_at_once(loopback, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match="No Ray cluster answers"):
            lab.sweep(SWEEP, folder=tmp_path, ray=f"127.0.0.1:{silent.getsockname()[1]}")
