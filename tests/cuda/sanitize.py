"""Run the GPU tests under compute-sanitizer, with each of its tools on each of the GPU's tiers.

    python -m tests.cuda.sanitize -k softmax

Other arguments go to pytest. It runs the tests of kernels, and not those of streams, which the tools serialise.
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
FILES = """
    gpu chains cliffs functions fused maps hopper_attention hopper_convolutions hopper_floats hopper_products
"""


def passes(program, tool, tier, selection):
    # A finding may ruin the context, and so fail every later test.
    tests = ["-x", "--once", *(f"tests/cuda/test_{name}.py" for name in FILES.split())]
    command = [program, "--tool", tool, *FLAGS, sys.executable, "-m", "pytest", *tests, *selection]
    environment = os.environ | {"NUMDNN_CUDA_ARCH": CEILINGS[tier]}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode == 0


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="only this one; may be repeated")
    parser.add_argument("--tier", action="append", choices=CEILINGS, help="only this one; may be repeated")
    parser.add_argument("--heavy", action="store_true", help="also the large cases, which take racecheck very long")
    chosen, others = parser.parse_known_args(arguments)
    selection = ["-m", "gpu" if chosen.heavy else "gpu and not heavy", *others]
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
