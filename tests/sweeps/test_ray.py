"""A real cluster, which this file starts on loopback and stops again."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

import lab
from lab.errors import UnavailableError
from lab.progress import Progress
from lab.requests import Sweep
from tests.conftest import lacking

# Not `ray start`, whose head reports home that its statistics are off.
HEAD = """
import sys, ray
context = ray.init(
    address="local", num_cpus=1, include_dashboard=False, object_store_memory=80_000_000,
    _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], logging_level="ERROR", log_to_driver=False,
)
node = ray._private.worker._global_node
node._ray_params.ray_client_server_port = int(sys.argv[2])
node.start_ray_client_server()
print(context["gcs_address"], flush=True)
sys.stdin.read()
"""
SWEEP = Sweep(
    base={"kind": "conv_bn_fold", "variants": ["folded"], "steps": 0, "height": 6, "width": 6},
    axes={"groups": [1, 3, 2]},
    arithmetics=["torch-fp32", "bf16-stochastic"],
    seeds=[0, 1],
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture(scope="module")
def loopback(pytestconfig, tmp_path_factory):
    if not (find_spec("ray") and find_spec("grpc")):
        lacking("ray[client] is not installed")
    # Without this file Ray asks the clouds' metadata addresses where it runs, statistics or not.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on any system
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # whose handlers can kill a client's server
        patch.setenv("HOME", str(home))
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
        yield


@pytest.fixture(scope="module")
def cluster(loopback):
    """The addresses for a node and for a driver outside, and the process that runs the head."""
    port, pipes = free_port(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        psutil.Popen([sys.executable, "-c", HEAD, folder, str(port)], **pipes) as head,
    ):
        address, deadline = head.stdout.readline().strip(), time.monotonic() + 120
        assert address.startswith("127.0.0.1:")
        while not listens(port) and time.monotonic() < deadline:
            time.sleep(0.2)
        yield address, f"ray://127.0.0.1:{port}", head
        head.stdin.close()  # it then stops the cluster's processes


def test_ray_gives_the_local_numbers_though_a_worker_is_killed(cluster, tmp_path):
    (address, _, head), killed = cluster, []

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


def test_a_driver_outside_is_told_which_address_to_give_and_that_one_works(
    cluster, tmp_path, monkeypatch
):
    inner, outer, _ = cluster
    sweep = Sweep(base={"kind": "diff"}, axes={"atol": [0.1, 5.0, -1.0]})
    monkeypatch.setattr(psutil, "process_iter", lambda *_: [])  # no node runs here
    with pytest.raises(UnavailableError, match=r"no node of a cluster.*give ray://HEAD:10001"):
        lab.sweep(sweep, folder=tmp_path, ray=inner)
    cells = lab.sweep(sweep, folder=tmp_path, ray=outer).exhibit("cells")
    assert [row[2] for row in cells.rows] == ["mismatch", "rounding", "failed"]


def test_ray_without_its_client_names_the_extra(loopback, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(UnavailableError, match=r"ray\[client\]"):
        lab.sweep(SWEEP, folder=tmp_path, ray=f"ray://127.0.0.1:{free_port()}")
