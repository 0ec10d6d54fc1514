"""The real bitsandbytes, with its pure-PyTorch quantizers in place of its native ones."""

import contextlib
import warnings

import pytest
import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    original = pytest.importorskip("bitsandbytes", reason="it is the oracle of these tests")


@contextlib.contextmanager
def pure_backend():
    """Its native CPU kernels are not nearest rounding, and shape some results differently."""
    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        for name in "quantize_blockwise", "dequantize_blockwise", "dequantize_4bit":
            operator = getattr(torch.ops.bitsandbytes, name).default

            def pure(*arguments, operator=operator):
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return operator._op_dk(key, *arguments)

            library.impl(name, pure, "CPU", allow_override=True)
        try:
            yield
        finally:
            library._destroy()


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert torch.equal(ours, theirs)
