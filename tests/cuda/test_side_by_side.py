"""Worker processes make a plan's PTX, and threads of the caller assemble it."""

import pytest

PROGRAM = """
    import sys, numpy as np, numdnn
    started = []
    sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
    x = np.random.default_rng(0).standard_normal((4, 8, 6, 6)).astype("float32")

    def layers(x):
        return numdnn.softmax(numdnn.avg_pool(numdnn.max_pool(numdnn.activation(x, "relu"), 2), 3), 1)

    on_gpu = numdnn.asarray(x, "cuda")
    result = np.asarray(numdnn.asarray(numdnn.capture(layers, on_gpu)(on_gpu), "cpu"))
    with numdnn.options(backend="reference"):
        print(len(started) >= 2, np.allclose(result, layers(x), atol=1e-6))
"""


@pytest.mark.gpu
def test_a_cold_capture_is_compiled_by_several_processes(python, tmp_path):
    assert python(PROGRAM, NUMDNN_CACHE_DIR=tmp_path, NUMDNN_COMPILE_JOBS=3) == "True True"
