"""`python -m benchmarks [GROUP...]`: each group in a process of its own, one after another."""

import os
import platform
import subprocess
import sys

GROUPS = ["streaming", "taps", "latency", "scaling", "recording", "executor", "training"]
GROUPS += ["jax_tap", "page"]

chosen = sys.argv[1:] or GROUPS
if unknown := set(chosen) - set(GROUPS):
    sys.exit(f"unknown group {', '.join(unknown)}: choose from {', '.join(GROUPS)}")
print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
print("Medians of interleaved rounds, with their range.")
failed = []
for group in chosen:
    print(f"\n{group}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{group}"]).returncode:
        failed.append(group)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
