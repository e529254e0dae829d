"""Measure every published figure again, each in a process of its own. It takes several hours."""

import argparse
import subprocess
import sys

COMMANDS = (
    "generated --seeds 14250:16250",
    "causal_models",
    "models --bugs",
    "models --correct --deal",
    "architectures",
    "model_cost",
    *(f"long_inputs {part}" for part in ("narrow", "smollm2", "dumps", "7b")),
    "consistency",
    "logprobs",
    "parallel",
    "verdict --every 7",
    "unlisted_bugs --dtype bf16",
    "op_catalogue",
    "probe",
    "probe_triton",
    "foreign_references",
    "command_start",
    "mistakes",
    "check_cost",
    "arithmetic",
    "onnx_deployed",
    "onnx_models",
    "onnx_memory",
    "onnx_speed",
    "weights --billion",
    "quantised",
    "quantised --blocks 2 --vocabulary 2048 --bugs",
    "plan",
    "reproducers",
    "training_verdict",
    "training",
    "diff",
    "sweep",
    "compare",
    "app_speed",
    "app_load",
    "app_sequences --seeds 0:500",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these benchmarks")
    names, failed = parser.parse_args().names, []
    if strangers := set(names) - {command.split()[0] for command in COMMANDS}:
        parser.error(f"there is no benchmark called {strangers.pop()}")
    for command in COMMANDS:
        name, *options = command.split()
        if name in names or not names:
            print(f"\n# {command}", flush=True)
            if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options]).returncode:
                failed.append(command)
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
