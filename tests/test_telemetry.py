import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from lab.telemetry import SWITCHES, switch_off

AS_IT_LOADS = """
import os, sys

def report(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(report)
import lab.frontends.onnx.runtimes.session
"""


def run(code, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in SWITCHES} | variables
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.split()


def test_the_switch_is_set_before_onnx_runtime_loads():
    assert run(AS_IT_LOADS) == ["1"]


@pytest.mark.parametrize(("given", "value"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_a_child_process_inherits_the_switch_or_the_users_own_choice(given, value):
    assert run("import lab, os; os.system('echo $ORT_DISABLE_TELEMETRY')", **given) == [value]


@pytest.mark.parametrize(("is_switched_off", "conversions"), [(True, 0), (False, 1)])
def test_a_hub_model_without_safetensors_is_sent_to_no_converter(
    monkeypatch, is_switched_off, conversions
):
    """The hub is a stub that has no file at all."""
    from transformers import LlamaConfig, LlamaModel, modeling_utils

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION")
    if is_switched_off:
        switch_off()
    converter = Mock(return_value=(None, "main", False))
    monkeypatch.setattr(modeling_utils, "auto_conversion", converter)
    monkeypatch.setattr(modeling_utils, "cached_file", Mock(return_value=None))
    monkeypatch.setattr(modeling_utils, "has_file", Mock(return_value=False))
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="safetensors"):
        LlamaModel.from_pretrained("some/model", config=LlamaConfig(), use_safetensors=True)
    assert converter.call_count == conversions
