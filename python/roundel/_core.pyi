from collections.abc import Callable, Sequence
from typing import Any, NewType, SupportsIndex, TypeAlias

from numpy.typing import NDArray
from torch import Tensor
from torch import dtype as DType

from roundel._scheme import Scheme
from roundel._storage import Packed

_Array: TypeAlias = NDArray[Any]
# An array comes with its dtype code. A tensor on the CPU needs none, and runs on torch's threads.
_Floats: TypeAlias = _Array | Tensor
# The fields of an rdl_optimizer, and those of each of its rdl_parameter.
_Group: TypeAlias = tuple[tuple[Any, ...], Sequence[tuple[Any, ...]]]
_Handle = NewType("_Handle", object)
# A GPU's memory is given by address: device, stream, workspace, its size, and the seed or 0.
_CudaCall: TypeAlias = tuple[int, int, int, int, int]
_CudaTensor: TypeAlias = tuple[int, int, tuple[int, ...]]  # Address, dtype code, shape.

def version() -> str: ...
def backend() -> str: ...
def backends() -> list[str]: ...
def selftest(index: int, /) -> tuple[str, str, str] | None: ...
def set_num_threads(count: SupportsIndex, /) -> None: ...
def get_num_threads() -> int: ...
def parse_scheme(text: str, changes: str, /) -> _Handle: ...
def text_sets(text: str, key: str, /) -> bool: ...
def with_rounding(scheme: _Handle, rounding: str, /) -> _Handle: ...
def describe_scheme(scheme: _Handle, /) -> dict[str, Any]: ...
def scheme_names() -> list[str]: ...
def count_values(scheme: _Handle, /) -> int: ...
def list_values(scheme: _Handle, out: _Array, /) -> None: ...
def scale_shape(scheme: _Handle, shape: tuple[int, ...], /) -> tuple[int, ...]: ...
def attach_torch(
    tensor_type: type,
    functions: tuple[object, ...],
    to_dlpack: object,
    exchange_table: object,
    library: bytes,
    /,
) -> bool: ...
def describe_tensor(tensor: object, /) -> tuple[tuple[int, ...], int] | None: ...
def try_draw() -> int | None: ...

# Each of these four gives None, and writes nothing, if a tensor cannot be used as it is.
def try_round(
    scheme: _Handle,
    x: Tensor,
    out: Tensor | None,
    seed: SupportsIndex | None,
    stream: SupportsIndex,
    offset: SupportsIndex,
    /,
) -> Tensor | None: ...
def try_quantize(
    packed: Packed[Any],
    x: Tensor,
    seed: SupportsIndex,
    stream: SupportsIndex,
    offset: SupportsIndex,
    /,
) -> int | None: ...
def try_dequantize(packed: Packed[Any], out: Tensor, /) -> Tensor | None: ...
def try_linear(
    weights: Packed[Any],
    x: Tensor,
    activations: Scheme | None,
    bias: Tensor | None,
    dtype: DType | None,
    /,
) -> Tensor | None: ...
def try_grouped_linear(
    weights: Packed[Any],
    sizes: tuple[int, ...],
    x: Tensor,
    ends: list[int],
    activations: Scheme | None,
    out: Tensor,
    /,
) -> Tensor | None: ...
def try_transformer_layer(
    layer: tuple[Any, ...], step: tuple[Any, ...], packed: tuple[Any, ...] | None, /
) -> Tensor | None: ...
def try_decode_cache(packed: tuple[Any, ...], keys: Tensor, values: Tensor, /) -> bool | None: ...
def round(
    scheme: _Handle,
    x: _Floats,
    out: _Floats,
    dtype: int | None,
    seed: SupportsIndex,
    stream: SupportsIndex,
    offset: SupportsIndex,
    clipped: Tensor | None = ...,
    out_is_fresh: bool = ...,
    /,
) -> None: ...
def compare(
    reference: _Floats, reference_dtype: int | None, other: _Floats, other_dtype: int | None, /
) -> tuple[float, float, float, int, int]: ...
def mean(x: _Floats, dtype: int | None, /) -> float: ...
def buffer_sizes(scheme: Scheme, layout: str, shape: tuple[int, ...], /) -> tuple[int, ...]: ...
def fit(
    packed: Packed[Any],
    x: _Floats,
    dtype: int | None,
    importance: NDArray[Any] | None,
    factor: NDArray[Any] | None,
    order: NDArray[Any] | None,
    keep_scales: bool,
    /,
) -> None: ...
def quantize(
    packed: Packed[Any],
    x: _Floats,
    dtype: int | None,
    seed: SupportsIndex,
    stream: SupportsIndex,
    offset: SupportsIndex,
    keep_scales: bool = False,
    /,
) -> None: ...
def dequantize(
    packed: Packed[Any], out: _Floats, dtype: int | None, fresh: bool = ..., /
) -> None: ...
def dequantize_add(
    packed: Packed[Any], alpha: float, beta: float, total: _Floats, dtype: int | None, /
) -> None: ...
def dequantize_rows(
    packed: Packed[Any], rows: _Array | Tensor, out: _Floats, dtype: int | None, /
) -> None: ...
def convert_layout(source: Packed[Any], target: Packed[Any], /) -> None: ...
def is_worth_preparing(
    scheme: Scheme, layout: str, shape: tuple[int, ...], activations: Scheme | None, /
) -> bool: ...
def unpack(packed: Packed[Any], part: int, out: _Array, /) -> None: ...
def pack(packed: Packed[Any], part: int, array: _Array, /) -> None: ...
def cuda_device_count() -> int: ...
def cuda_prepare(device: int, /) -> bool: ...
def cuda_workspace_size(scheme: _Handle, shape: tuple[int, ...], /) -> int: ...
def can_refuse(scheme: _Handle, /) -> bool: ...
def cuda_round(
    call: _CudaCall,
    scheme: _Handle,
    x: _CudaTensor,
    out: _CudaTensor,
    seed: SupportsIndex,
    stream: SupportsIndex,
    offset: SupportsIndex,
    clipped: int,
    /,
) -> None: ...

# `packed` has an address and a size for each buffer.
def cuda_quantize(
    call: _CudaCall,
    packed: Packed[tuple[int, int]],
    x: _CudaTensor,
    seed: SupportsIndex,
    stream: SupportsIndex,
    offset: SupportsIndex,
    refused: int,
    /,
) -> None: ...
def cuda_dequantize(
    call: _CudaCall, packed: Packed[tuple[int, int]], out: _CudaTensor, /
) -> None: ...
def matmul(
    weights: Packed[Any],
    x: _Floats | Packed[Any],
    x_dtype: int | None,
    activations: _Handle | None,
    bias: _Floats | None,
    bias_dtype: int | None,
    function: int,
    out: _Floats | Packed[Any],
    out_dtype: int | None,  # 4 and 5 ask for int32 and int64 sums. None is for a new tensor.
    /,
) -> None: ...
def rounded_matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    accumulator: _Handle,
    product: _Handle | None,
    chunk: int | None,
    total: _Handle | None,
    seed: SupportsIndex,
    stream: SupportsIndex,
    offset: SupportsIndex,
    /,
) -> None: ...

# A step gives None, and moves nothing, if a tensor cannot be used as it is.
def optimizer_step(groups: Sequence[_Group], /) -> int | None: ...
def optimizer_measure(group: _Group, squares: object, /) -> None: ...
def cuda_optimizer_step(
    groups: Sequence[_Group],
    device: int,
    new_call: Callable[[int], tuple[_CudaCall, object]] | None,
    skipped: int,
    /,
) -> bool | None: ...
def operator_names() -> list[str]: ...
def primitive_names() -> list[str]: ...
def graph_create() -> _Handle: ...

# A node goes either way as a dict of rdl_node's fields. The caller vouches for its arrays' sizes.
def graph_add(graph: _Handle, node: dict[str, Any], /) -> int: ...
def graph_size(graph: _Handle, /) -> int: ...
def graph_node(graph: _Handle, index: int, /) -> dict[str, Any]: ...
def graph_array(graph: _Handle, index: int, field: str, size: int, /) -> bytes | None: ...
def graph_prepare(graph: _Handle, keep_grids: bool, /) -> _Handle: ...
def graph_convert(
    prepared: _Handle,
    ranges: bytes,
    precisions: bytes,
    means: tuple[bytes | None, ...],
    zero_points: bool,
    /,
) -> _Handle: ...
def graph_save(converted: _Handle, /) -> bytes: ...
def graph_load(data: bytes, /) -> _Handle: ...
def runner_threads(on_torch: bool, /) -> int: ...
def runner_create(converted: _Handle, on_torch: bool, /) -> _Handle: ...

# The caller vouches for the sizes. `codes` and `seconds` are empty unless they are wanted.
def runner_run(
    runner: _Handle,
    batch: int,
    inputs: tuple[_Array, ...],
    outputs: tuple[_Array, ...],
    codes: tuple[_Array | None, ...],
    seconds: tuple[_Array, ...],
    /,
) -> None: ...
def observer_methods() -> list[str]: ...
def observer_create(method: int, momentum: float, percentile: float, /) -> _Handle: ...
def observer_merge(observer: _Handle, other: _Handle, /) -> None: ...
def observer_save(observer: _Handle, /) -> bytes: ...
def observer_load(data: bytes, /) -> _Handle: ...
def observer_observe(observer: _Handle, x: _Floats, dtype: int | None, /) -> None: ...
def observer_range(observer: _Handle, non_negative: bool, /) -> tuple[float, float]: ...
