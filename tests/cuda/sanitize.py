"""Run the GPU tests under compute-sanitizer, with each of its tools on each of the GPU's tiers.

    python -m tests.cuda.sanitize -k softmax

Other arguments go to pytest. Tests of timing are left out, since the tools serialise the kernels.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numdnn
from numdnn._runtime import registry

TOOLS = ("memcheck", "racecheck", "synccheck")
CEILINGS = {"portable": "sm_75", "mma": "sm_80", "wgmma": "sm_90"}  # Each leaves its tier as the newest.
# Some tests provoke the driver's errors, and some start processes.
FLAGS = ("--error-exitcode", "1", "--report-api-errors", "no", "--target-processes", "all")
FLAGS += ("--show-backtrace", "device")  # For the host's, the tools enter Python, and the test of threads hangs.
HUGE = "tests/cuda/test_gpu.py::test_more_than_2_to_the_31_elements"  # Only memcheck has more to find there.


def passes(program, tool, tier, selection):
    # A finding may ruin the context, and so fail every later test.
    tests = ["-x", "-m", "gpu", "--once", "tests/cuda/test_gpu.py"]
    tests += [] if tool == "memcheck" else ["--deselect", HUGE]
    command = [program, "--tool", tool, *FLAGS, sys.executable, "-m", "pytest", *tests, *selection]
    environment = os.environ | {"NUMDNN_CUDA_ARCH": CEILINGS[tier]}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode == 0


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="only this one; may be repeated")
    parser.add_argument("--tier", action="append", choices=CEILINGS, help="only this one; may be repeated")
    chosen, selection = parser.parse_known_args(arguments)
    if (program := shutil.which("compute-sanitizer")) is None:
        parser.error("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    try:
        tiers = registry.device_named("cuda:0").target.tiers
    except numdnn.Error as error:
        parser.error(str(error))
    if missing := [tier for tier in chosen.tier or () if tier not in tiers]:
        parser.error(f"this GPU has no tier {missing[0]}")
    runs = itertools.product(chosen.tool or TOOLS, chosen.tier or tiers)
    verdicts = {(tool, tier): passes(program, tool, tier, selection) for tool, tier in runs}
    for (tool, tier), passed in verdicts.items():
        print(f"{tool} on {tier}: {'clean' if passed else 'FAILED'}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
