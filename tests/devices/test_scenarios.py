"""The scenarios, in a process of their own: the stand-in cannot be unloaded, nor a GPU revived."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SCENARIOS = ("checks.py", "entry_points.py", "probes.py")  # the last one kills the device


def run_scenarios(device):
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SCENARIOS],
        cwd=HERE,
        env={**os.environ, "LAB_TEST_DEVICE": device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_a_stand_in_device_gives_the_cpus_answers():
    assert "skipped" not in run_scenarios("standin")


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_answers():
    if not torch.accelerator.is_available():
        pytest.skip("there is no GPU")
    run_scenarios(torch.accelerator.current_accelerator().type)
