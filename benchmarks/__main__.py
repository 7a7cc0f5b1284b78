"""`python -m benchmarks [--device cuda] [GROUP...]`: each group in a process of its own."""

import argparse
import os
import platform
import subprocess
import sys

GROUPS = [
    *("streaming", "taps", "latency", "scaling", "recording"),
    *("trap", "training", "vitals", "jax_trap", "jax_tap", "keras_trap", "tensorflow_trap"),
    *("executor", "serving", "page", "overview"),
]

parser = argparse.ArgumentParser()
parser.add_argument("groups", nargs="*")
parser.add_argument("--device", default="cpu", help="where the group `trap` trains")
options = parser.parse_args()
chosen = options.groups or GROUPS
if unknown := set(chosen) - set(GROUPS):
    sys.exit(f"unknown group {', '.join(unknown)}: choose from {', '.join(GROUPS)}")
print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
print("Medians of interleaved rounds, with their range.")
failed = []
for group in chosen:
    print(f"\n{group}", flush=True)
    device = ["--device", options.device] if group == "trap" else []
    if subprocess.run([sys.executable, "-m", f"benchmarks.{group}", *device]).returncode:
        failed.append(group)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
