"""PyTorch's tensors as arguments."""

import numpy as np
import pytest

import numdnn

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_results_have_the_library_dtype_and_order_of_the_first_input(dtype, torch):
    x = torch.ones(2, 3, 4, 4, dtype=getattr(torch, dtype)).to(memory_format=torch.channels_last)
    y = numdnn.conv(x, numdnn.constant(x[:, :, :2, :2]))
    assert y.dtype == x.dtype and y.is_contiguous(memory_format=torch.channels_last)
    assert y.shape == (2, 2, 3, 3) and (y == 12).all()


def test_libraries_mix(torch):
    x, weight = np.ones((2, 3), np.float32), torch.ones(4, 3)
    assert isinstance(numdnn.linear(x, weight), np.ndarray) and isinstance(numdnn.linear(weight, x), torch.Tensor)
    out = torch.zeros(2, 4)
    assert numdnn.linear(x, weight, out=out) is out and (out == 3).all()


def test_views_go_both_ways_without_a_copy(torch):
    x = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)[1:].T
    again = torch.from_dlpack(numdnn.asarray(x))
    assert (again.data_ptr(), again.stride(), again.dtype) == (x.data_ptr(), x.stride(), x.dtype)


def test_a_gradient_is_never_dropped_silently(torch):
    x = torch.nn.Parameter(torch.ones(3))
    with torch.no_grad():
        assert numdnn.activation(x, "relu").tolist() == [1, 1, 1]
    with pytest.raises(numdnn.ArgumentError, match="x requires a gradient"):
        numdnn.activation(x, "relu")


def test_autograd_notices_a_write(torch):
    factor = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * factor).sum()
    numdnn.transform(factor, scale=2.0, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_and_empty_tensors(torch):
    with torch.inference_mode():
        x = -torch.ones(3)
        assert numdnn.activation(x, "relu", out=x).tolist() == [0, 0, 0]
    assert numdnn.softmax(torch.ones(0, 3)).shape == (0, 3)


def test_tensors_without_plain_values_are_refused(torch):
    negated = torch.ones(3, dtype=torch.complex64).conj().imag
    for x in (torch.ones(3, device="meta"), torch.ones(3).to_sparse(), negated, torch.ones(3, dtype=torch.int16)):
        with pytest.raises(numdnn.ArgumentTypeError, match="x is"):
            numdnn.activation(x, "relu")
