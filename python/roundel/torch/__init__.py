"""Low precision in PyTorch. Importing this registers the operators `torch.ops.roundel`."""

from roundel.torch import optim
from roundel.torch._accumulate.layers import RoundedConv2d, RoundedLinear
from roundel.torch._accumulate.matmul import rounded_matmul
from roundel.torch._inference.layers import QuantizedEmbedding, QuantizedLinear
from roundel.torch._inference.loading import load_model
from roundel.torch._inference.saving import save_model
from roundel.torch._inference.tensor import QuantizedTensor
from roundel.torch._inference.tensor import _rebuild_quantized_tensor as _rebuild_quantized_tensor
from roundel.torch._int8.converted import ConvertedModel, convert
from roundel.torch._int8.prepared import PreparedModel, calibrate, prepare
from roundel.torch._models import dequantize_model, plan_model, quantize_model
from roundel.torch._simulate.lower import lower, restore
from roundel.torch._simulate.quantizer import Quantizer
from roundel.torch._simulate.report import Report

__all__ = [
    "ConvertedModel",
    "PreparedModel",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedTensor",
    "Quantizer",
    "Report",
    "RoundedConv2d",
    "RoundedLinear",
    "calibrate",
    "convert",
    "dequantize_model",
    "load_model",
    "lower",
    "optim",
    "plan_model",
    "prepare",
    "quantize_model",
    "restore",
    "rounded_matmul",
    "save_model",
]
