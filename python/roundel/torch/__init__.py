"""Low precision in PyTorch. Importing this registers the operators `torch.ops.roundel`."""

from roundel.torch import optim
from roundel.torch._int8.converted import ConvertedModel, convert
from roundel.torch._int8.prepared import PreparedModel, calibrate, prepare
from roundel.torch._load_model import load_model
from roundel.torch._lower import lower, restore
from roundel.torch._matmul import rounded_matmul
from roundel.torch._matmul_layers import RoundedConv2d, RoundedLinear
from roundel.torch._model_files import save_model
from roundel.torch._packed_layers import QuantizedEmbedding, QuantizedLinear
from roundel.torch._quantize_model import quantize_model
from roundel.torch._quantizer import Quantizer
from roundel.torch._report import Report

__all__ = [
    "ConvertedModel",
    "PreparedModel",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "Quantizer",
    "Report",
    "RoundedConv2d",
    "RoundedLinear",
    "calibrate",
    "convert",
    "load_model",
    "lower",
    "optim",
    "prepare",
    "quantize_model",
    "restore",
    "rounded_matmul",
    "save_model",
]
