# Written by docs/generate.py.
# ruff: noqa
# fmt: off
from typing import Any

__version__: str

from numdnn._errors import ArgumentError as ArgumentError
from numdnn._errors import ArgumentTypeError as ArgumentTypeError
from numdnn._arrays.array import Array as Array
from numdnn._errors import DeviceError as DeviceError
from numdnn._errors import Error as Error
from numdnn._errors import OutOfMemoryError as OutOfMemoryError
from numdnn._errors import UnsupportedError as UnsupportedError
from numdnn._ops.elementwise.functions import activation as activation
def activation_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.pool.functions import adaptive_avg_pool as adaptive_avg_pool
def adaptive_avg_pool_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.pool.functions import adaptive_max_pool as adaptive_max_pool
def adaptive_max_pool_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.arithmetic.functions import add as add
from numdnn._runtime.registry import add_backend_path as add_backend_path
def add_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.memory import asarray as asarray
from numdnn._ops.attention.functions import attention as attention
def attention_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.pool.functions import avg_pool as avg_pool
def avg_pool_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._runtime.registry import backends as backends
from numdnn._ops.norm.functions import batch_norm as batch_norm
def batch_norm_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._graph.capture import capture as capture
from numdnn._ops.concat.functions import concat as concat
def concat_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.memory import constant as constant
from numdnn._ops.conv.functions import conv as conv
def conv_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.conv.functions import conv_backward_input as conv_backward_input
from numdnn._ops.conv.functions import conv_backward_weight as conv_backward_weight
from numdnn._ops.conv.functions import conv_transpose as conv_transpose
def conv_transpose_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.memory import copy as copy
from numdnn._ops.ctc_loss.functions import ctc_loss as ctc_loss
def ctc_loss_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.quantized.functions import dequantize as dequantize
from numdnn._runtime.registry import devices as devices
from numdnn._ops.elementwise.custom import elementwise as elementwise
def elementwise_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.memory import empty as empty
from numdnn._ops.grid_sample.functions import grid_sample as grid_sample
def grid_sample_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.group_norm.functions import group_norm as group_norm
def group_norm_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.recurrent.functions import gru as gru
from numdnn._ops.recurrent.functions import gru_backward as gru_backward
from numdnn._ops.interpolate.functions import interpolate as interpolate
def interpolate_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.layer_norm.functions import layer_norm as layer_norm
def layer_norm_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.linear.functions import linear as linear
def linear_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.softmax.functions import log_softmax as log_softmax
def log_softmax_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.recurrent.functions import lstm as lstm
from numdnn._ops.recurrent.functions import lstm_backward as lstm_backward
from numdnn._ops.matmul.functions import matmul as matmul
def matmul_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.pool.functions import max_pool as max_pool
def max_pool_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.arithmetic.functions import multiply as multiply
def multiply_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._runtime.options import options as options
from numdnn._ops.pad.functions import pad as pad
def pad_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.quantized.functions import quantize as quantize
from numdnn._ops.quantized.functions import quantized_conv as quantized_conv
from numdnn._ops.quantized.functions import quantized_linear as quantized_linear
from numdnn._ops.layer_norm.functions import rms_norm as rms_norm
def rms_norm_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.recurrent.functions import rnn as rnn
from numdnn._ops.recurrent.functions import rnn_backward as rnn_backward
from numdnn._ops.softmax.functions import softmax as softmax
def softmax_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.arithmetic.functions import sum as sum
def sum_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.memory import synchronize as synchronize
from numdnn._ops.take.functions import take as take
def take_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.elementwise.functions import transform as transform
def transform_backward(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ...
from numdnn._ops.memory import zeros as zeros
