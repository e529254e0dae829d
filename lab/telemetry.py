"""Libraries that report home by default, and the switches that stop them."""

import os

SWITCHES = (
    "ORT_DISABLE_TELEMETRY",  # read once, as the runtime loads; its queue holds users' node names
    "OPENVINO_TELEMETRY_OPTOUT",  # `import openvino` itself sends an event
    "HF_HUB_DISABLE_TELEMETRY",
    "DISABLE_SAFETENSORS_CONVERSION",  # transformers would post a model's name to a converter
)


def switch_off() -> dict[str, str]:
    """Set each switch that the user has not, and give them all, for processes started elsewhere."""
    return {name: os.environ.setdefault(name, "1") for name in SWITCHES}
