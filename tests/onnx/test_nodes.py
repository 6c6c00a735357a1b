"""ONNX's own tests of each operator: all on the reference backend, and a sample on the kernels."""

import re

import pytest

from . import nodes
from .models import onnx

# With `--cases`, the kernels take them all.
SAMPLE = """
    argmax_keepdims_random_select_last_index argmin_no_keepdims_random cumsum_1d_reverse_exclusive cumsum_2d_int32
    reduce_prod_keepdims_random reduce_max_bool_inputs div_int32_trunc where_long_example constant_pad reflect_pad
    conv_with_strides_and_asymmetric_padding convtranspose_pads maxpool_with_argmax_2d_precomputed_pads
    gemm_all_attributes gather_negative_indices gathernd_example_float32 quantizelinear_axis lstm_with_initial_bias
    resize_downsample_scales_cubic_antialias layer_normalization_3d_axis1_epsilon softmax_axis_1 slice_neg_steps
"""


def test_every_case_is_right_or_refused_and_the_manual_lists_them():
    outcomes = nodes.on_the_reference()
    assert not nodes.wrong(outcomes)
    (listed,) = nodes.GENERATED.findall(nodes.PAGE.read_text("utf-8"))
    if f"onnx {onnx.__version__}," in listed:
        assert listed == nodes.section(outcomes), "run `python -m tests.onnx.nodes`"
    else:  # Another release has other cases.
        names = {name for name in re.findall(r"\w+", listed) if onnx.defs.has(name)}
        assert names <= set(nodes.by_operator(outcomes))


def test_cases_on_the_kernels(each_device, request):
    sample = [f"test_{name}" for name in SAMPLE.split()]
    names = nodes.cases() if request.config.getoption("--cases") else sample
    outcomes = {name: nodes.outcome(nodes.cases()[name], each_device) for name in names}
    assert not nodes.wrong(outcomes)
    assert {outcomes[name] for name in sample} == {"right"}


@pytest.mark.parametrize("device", ["CPU", "abacus"])
def test_supports_device(device):
    assert nodes.numdnn.onnx.backend.supports_device(device) == (device == "CPU")
