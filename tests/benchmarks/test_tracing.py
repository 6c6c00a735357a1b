"""What the profiler's figures count."""

import gc


def test_earlier_garbage_does_not_lower_a_peak(torch, require):
    peak_bytes = require("benchmarks.tracing").peak_bytes
    cycle = []
    cycle.append(cycle)
    peak_bytes(lambda: cycle.append(torch.empty(256)), "cpu")  # Only a traced block's release is counted.
    cycle = None
    assert peak_bytes(lambda: (gc.collect(), torch.empty(1024)), "cpu") == 4096
