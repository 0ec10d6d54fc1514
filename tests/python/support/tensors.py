"""What the tests of the torch side share.

Their reference is the NumPy interface, which the other tests hold against the oracle.
"""

import ml_dtypes
import torch

import roundel

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NOISY = "e2m1:rounding=stochastic"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample(*shape, dtype=torch.float32, seed=0):
    """Values of which some overflow e2m1. The global generator is left alone."""
    generator = torch.Generator().manual_seed(seed)
    return (4 * torch.randn(shape, generator=generator)).to(dtype)


def bits(tensor):
    return tensor.detach().resolve_neg().view(_INTEGERS[tensor.itemsize])


def same(first, second):
    return first.dtype == second.dtype and torch.equal(bits(first), bits(second))


def as_numpy(tensor):
    dtype = ml_dtypes.bfloat16 if tensor.dtype == torch.bfloat16 else str(tensor.dtype)[6:]
    return bits(tensor).numpy().view(dtype)


def reference(tensor, scheme, **options):
    rounded = roundel.round(as_numpy(tensor), scheme, **options)
    return torch.from_numpy(rounded.view(f"i{tensor.itemsize}")).view(tensor.dtype)


def seeds_after(manual_seed, count):
    """The seeds that the documented draw gives. The generator is left ready to give them again."""
    torch.manual_seed(manual_seed)
    seeds = [int(torch.randint(2**62, ())) for _ in range(count)]
    torch.manual_seed(manual_seed)
    return seeds


def value_and_gradient(function, x, upstream):
    x = x.detach().requires_grad_()
    y = function(x)
    y.backward(upstream)
    return y.detach(), x.grad
