"""A packed tensor."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, cast, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from roundel import _core, _interop
from roundel._arrays import (
    DTYPE_CODES,
    Array,
    check_output,
    float_dtype,
    restore_byte_order,
)
from roundel._interop import is_tensor, is_tensor_dtype
from roundel._parts import as_packed_bytes, as_part, describe_parts
from roundel._scheme import Scheme
from roundel._storage import (
    PARTS,
    PREPARED,
    Packed,
    Shape,
    ShapeLike,
    as_shape,
    buffer_shapes,
    check_buffers,
    check_stored_layout,
    new_buffer,
    shapes_of_buffers,
)

if TYPE_CHECKING:
    from roundel._interop import DType

__all__ = ["Quantized", "buffer_shapes", "check_reusable"]

_PICKLE_VERSION = 1


@final
class Quantized:
    """A tensor stored as packed codes: `value = scale * (decode(code) - zero_point) - offset`.

    `roundel.quantize`, `roundel.load` and `Quantized.from_parts` make one. Two are equal when they
    have the same scheme, shape, dtype, layout and bytes. It can be pickled, and `copy.deepcopy`
    copies its storage.

    One made from a torch tensor has a torch dtype, and gives tensors on that tensor's device
    wherever arrays are named below.
    """

    __module__ = "roundel"  # Pickles name the public path.
    __slots__ = (
        "__weakref__",
        "_device",
        "_dtype",
        "_layout",
        "_on_gpu",
        "_parts",
        "_scheme",
        "_shape",
        "_stored",
    )

    _device: str | None  # Where tensors are given back; None gives arrays.
    _dtype: np.dtype[Any]
    _layout: str
    _on_gpu: bool
    _parts: dict[str, Any]  # The storage: uint8 arrays, or tensors if it is on a GPU.
    _scheme: Scheme
    _shape: Shape
    _stored: Packed[Any]  # The storage as the extension takes it, wherever it is.

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError("make a Quantized with roundel.quantize or Quantized.from_parts")

    @classmethod
    def from_parts(
        cls,
        scheme: str | Scheme,
        shape: ShapeLike,
        data: ArrayLike | bytes | None = None,
        scales: ArrayLike | None = None,
        zero_points: ArrayLike | None = None,
        *,
        codes: ArrayLike | None = None,
        outer_scales: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        outer_offsets: ArrayLike | None = None,
        dtype: DTypeLike | DType = "float32",
        layout: str = "native",
    ) -> Quantized:
        """Build a Quantized from copies of arrays like those that its attributes give.

        Pass either packed `data` (which may also be flat, or bytes) or unpacked `codes`, and each
        other part that the scheme stores. Scales are numbers, not codes, and are read as float32.
        A part that the scheme fixes, or that `data` holds in the "gguf" layout, may be left out,
        and must agree if it is given. So GGUF's blocks can be passed as they are.

        ```python
        Quantized.from_parts(
            "uint4:group=row", (1, 3), codes=[[0, 5, 15]], scales=[0.5], zero_points=[5]
        ).dequantize()  # [[-2.5, 0.0, 5.0]]
        ```

        Raises:
            TypeError, ValueError: A part is missing, has the wrong form, or holds a value that the
                storage cannot hold exactly.
        """
        if (data is None) == (codes is None):
            raise TypeError("pass exactly one of data (packed) and codes (one per value)")
        scheme, shape = Scheme(scheme), as_shape(shape)
        shapes = shapes_of_buffers(scheme, shape, layout)
        packed = None if data is None else as_packed_bytes(data, shapes["codes"])
        needed = set(shapes_of_buffers(scheme, shape, "native"))
        if packed is not None:
            needed = set(shapes) - {"codes"}
        # The outer parts are packed first, since the codes of scales and offsets depend on them.
        given = {
            "codes": codes,
            "outer_scales": outer_scales,
            "outer_offsets": outer_offsets,
            "scales": scales,
            "zero_points": zero_points,
            "offsets": offsets,
        }
        arrays = _convert_parts(scheme, shape, given, needed)

        buffers = {name: np.zeros(size, np.uint8) for name, size in shapes.items()}
        if packed is not None:
            buffers["codes"][...] = packed
        result = cls._new(scheme, shape, float_dtype(dtype), layout, buffers)
        for name, array in arrays.items():
            if packed is not None and layout == "gguf":
                result._check_agrees(name, array)
            else:
                _core.pack(result._packed(), PARTS.index(name), array)
        source = codes if data is None else data
        return result._move(str(source.device) if is_tensor(source) else None)

    @classmethod
    def _from_buffers(
        cls,
        scheme: str | Scheme,
        shape: ShapeLike,
        dtype: DTypeLike,
        layout: str,
        buffers: Mapping[str, Array],
    ) -> Quantized:
        """Wrap raw buffers, as `buffer_shapes` describes them, without a copy."""
        scheme, shape = Scheme(scheme), as_shape(shape)
        shapes = shapes_of_buffers(scheme, shape, layout)
        check_buffers(buffers, shapes)
        ordered = {name: buffers[name] for name in shapes}
        return cls._new(scheme, shape, float_dtype(dtype), layout, ordered)

    @classmethod
    def _allocate(
        cls, scheme: Scheme, shape: Shape, dtype: np.dtype[Any], layout: str
    ) -> Quantized:
        """One whose bytes are still to be written."""
        shapes = shapes_of_buffers(scheme, shape, layout)
        buffers = {name: new_buffer(size) for name, size in shapes.items()}
        return cls._new(scheme, shape, dtype, layout, buffers)

    @classmethod
    def _new(
        cls,
        scheme: Scheme,
        shape: Shape,
        dtype: np.dtype[Any],
        layout: str,
        buffers: dict[str, Any],
        gpu: str | None = None,
    ) -> Quantized:
        self = object.__new__(cls)
        self._scheme, self._shape, self._dtype = scheme, shape, dtype
        self._layout, self._device = layout, gpu
        self._store(buffers, gpu is not None)
        return self

    def _store(self, parts: dict[str, Any], on_gpu: bool) -> None:
        self._parts, self._on_gpu = parts, on_gpu
        # This is what Packed(...) does, without its keywords, which cost as much as a small call.
        fields = self._scheme, self._layout, self._shape, *map(parts.get, PARTS)
        self._stored = tuple.__new__(Packed, fields)

    def _move(self, device: str | None) -> Quantized:
        """Have a new one give tensors on `device`, and store it there if the kernels read it."""
        self._device = device
        # A pickle is still read where there are no tensors.
        if device is None or not _interop.library_is_loaded():
            return self
        if (moved := _interop.adapter.to_gpu(self._stored, device)) is not None:
            self._store(moved.parts(), True)
        return self

    def _keep(self, written: Packed[Any], dtype: np.dtype[Any], device: str | None) -> None:
        """Take the bytes of a result, if they are not yet in the storage, and its description."""
        if written is not self._stored:
            _interop.adapter.copy_buffers(written, self._stored)
        self._dtype = dtype
        if not self._on_gpu:
            self._device = device

    @property
    def _buffers(self) -> dict[str, NDArray[np.uint8]]:
        """The storage, or a copy of it on the host."""
        return self._packed().parts() if self._on_gpu else self._parts

    @property
    def scheme(self) -> Scheme:
        """The scheme, with any `rounding=` of the call applied."""
        return self._scheme

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor that this stands for."""
        return self._shape

    @property
    def dtype(self) -> Any:
        """The dtype of the source, which `dequantize` returns by default."""
        return self._dtype if self._device is None else _interop.adapter.tensor_dtype(self._dtype)

    @property
    def layout(self) -> str:
        """How the bytes are arranged: "native", "gguf", "bitsandbytes" or "prepared"."""
        return self._layout

    @property
    def nbytes(self) -> int:
        """The bytes of all the storage: codes, scales and zero points."""
        return sum(buffer.nbytes for buffer in self._parts.values())

    @property
    def data(self) -> Any:
        """The packed codes as uint8: the storage itself, not a copy.

        Their shape is `shape[:-1] + (bytes in a row,)`, or flat in the "bitsandbytes" layout.
        """
        codes = self._parts["codes"]
        return _interop.adapter.alias(codes) if self._on_gpu else self._give(codes.view())

    @property
    def codes(self) -> Any:
        """A new array of one code per value, in the narrowest of 8, 16 and 32 bits.

        A code is the integer itself for a signed integer or fixed-point element, the index for a
        codebook, and otherwise the bit pattern.
        """
        return self._give(self._unpack("codes"))

    @property
    def scales(self) -> Any:
        """A new float32 array of each group's scale, with any outer scale applied.

        A fixed scale gives a 0-d array, and an unscaled scheme None.
        """
        return self._give(self._unpack("scales"))

    @property
    def zero_points(self) -> Any:
        """A new array shaped like `scales` and typed like `codes`; None if the scheme has none."""
        return self._give(self._unpack("zero_points"))

    @property
    def offsets(self) -> Any:
        """A new array of what is subtracted from each group; None if the scheme has none."""
        return self._give(self._unpack("offsets"))

    @property
    def outer_scales(self) -> Any:
        """A new float32 array of the scales of the scales; None unless there are two levels."""
        return self._give(self._unpack("outer_scales"))

    @property
    def outer_offsets(self) -> Any:
        """A new float32 array of the scales of the offsets; None unless those have any."""
        return self._give(self._unpack("outer_offsets"))

    def dequantize(self, dtype: DTypeLike | DType | None = None, out: Any = None) -> Any:
        """The values, as an array of `dtype`: by default that of `out`, or else of the source.

        `out` is an array of this shape and any strides to fill and return. A torch dtype, or a
        tensor as `out`, gives a tensor whatever the source was.
        """
        if out is None:
            if self._device or (dtype is not None and is_tensor_dtype(dtype)):
                return _interop.adapter.dequantize(self, dtype, None)
            chosen = self._dtype if dtype is None else float_dtype(dtype)
            out = np.empty(self._shape, chosen if dtype is None else cast("DTypeLike", dtype))
            code = DTYPE_CODES[chosen]
        elif type(out) is not np.ndarray and isinstance(out, _interop.tensor_type):
            return _interop.adapter.dequantize(self, dtype, out)
        else:
            code = check_output(out, self._shape, None if dtype is None else float_dtype(dtype))
        _core.dequantize(self._packed(), out, code)
        restore_byte_order(out)
        return out

    def to_layout(self, layout: str) -> Quantized:
        """A copy in `layout`.

        "gguf" is for GGUF's block types, and "bitsandbytes" for 4-bit codes. "prepared" is for a
        matrix of integer weights, and makes `matmul` with integer activations faster; it is saved
        as "native".
        """
        result = self._allocate(self._scheme, self._shape, self._dtype, layout)
        _core.convert_layout(self._packed(), result._packed())
        return result._move(self._device)

    def _packed(self) -> Packed[Any]:
        """For a call on the host. One that writes must be followed by `_keep`."""
        return self._stored.map(_interop.adapter.host_copy) if self._on_gpu else self._stored

    def _give(self, array: Array | None) -> Any:
        if array is None or self._device is None:
            return array
        return _interop.adapter.from_array(array, self._device)

    def _unpack(self, name: str) -> Array | None:
        part = describe_parts(self._scheme, self._shape).get(name)
        if part is None:
            return None
        array = np.empty(part.shape, part.dtype)
        _core.unpack(self._packed(), PARTS.index(name), array)
        return array

    def _check_agrees(self, name: str, array: Array) -> None:
        stored = self._unpack(name)
        if stored is None or not np.array_equal(stored, array, equal_nan=True):
            raise ValueError(f"{name} differ from those that data holds in the gguf layout")

    def __repr__(self) -> str:
        return (
            f"Quantized(scheme={str(self._scheme)!r}, shape={self._shape}, dtype={self.dtype}, "
            f"layout={self._layout!r}, nbytes={self.nbytes})"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Quantized):
            return NotImplemented
        return (
            self._scheme == other._scheme
            and (self._shape, self._dtype) == (other._shape, other._dtype)
            and self._layout == other._layout
            and all(map(np.array_equal, self._buffers.values(), other._buffers.values()))
        )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # Without this, NumPy would wrap the object itself in an array.
        raise TypeError("a Quantized is not an array: call its dequantize()")

    def __getstate__(self) -> dict[str, Any]:
        if self._layout == PREPARED:
            return self.to_layout("native").__getstate__() | {"prepared": True}
        return {
            "version": _PICKLE_VERSION,
            "scheme": self._scheme.expansion,
            "shape": self._shape,
            "dtype": self._dtype.name,
            "layout": self._layout,
            "device": self._device,
            "buffers": {name: np.asarray(buffer) for name, buffer in self._buffers.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict):
            raise TypeError(f"the state of a Quantized is {state!r:.60}, but must be a dict")
        if (version := state.get("version")) != _PICKLE_VERSION:
            raise ValueError(
                f"this Quantized was pickled in version {version!r:.20} of the format, but this "
                f"Roundel reads version {_PICKLE_VERSION}: upgrade it"
            )
        if missing := {"scheme", "shape", "dtype", "layout", "buffers"} - state.keys():
            raise ValueError(f"the state of a Quantized has no {min(missing)}")
        if not isinstance(state["buffers"], dict) or not _is_device(state.get("device")):
            raise ValueError("the state of a Quantized has damaged buffers or a damaged device")
        checked = self._from_buffers(
            state["scheme"], state["shape"], state["dtype"], state["layout"], state["buffers"]
        )
        check_stored_layout(checked._layout)
        if state.get("prepared"):
            checked = checked.to_layout(PREPARED)
        self._scheme, self._shape, self._dtype = checked._scheme, checked._shape, checked._dtype
        self._layout = checked._layout
        self._store(checked._parts, False)
        try:
            self._move(state.get("device"))
        except RuntimeError as error:
            raise ValueError(f"cannot put a Quantized on {state['device']!r}: {error}") from error


def check_reusable(out: object, scheme: Scheme, shape: tuple[int, ...]) -> None:
    """Check that `out` can take a result of this scheme and shape."""
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    if out._scheme is not scheme and out._scheme != scheme:
        raise ValueError(f"out has scheme {out.scheme}, but must have {scheme}")
    if out._shape != shape:
        raise ValueError(f"out has shape {out.shape}, but must have {shape}")
    for buffer in () if out._on_gpu else out._parts.values():
        if not buffer.flags.writeable:
            raise ValueError("out is read-only, but must be writable: pass copy.deepcopy(out)")


def _is_device(name: object) -> bool:
    return name is None or (isinstance(name, str) and bool(re.fullmatch(r"[a-z]+(:\d+)?", name)))


def _convert_parts(
    scheme: Scheme, shape: Shape, given: Mapping[str, object], needed: set[str]
) -> dict[str, Array]:
    parts = describe_parts(scheme, shape)
    arrays = {}
    for name, value in given.items():
        if value is None:
            if name in needed:
                raise ValueError(f"{scheme} needs {name}, of shape {parts[name].shape}")
        elif name in parts:
            arrays[name] = as_part(value, name, parts[name])
        else:
            raise ValueError(f"{scheme} has no {name}, so pass None")
    return arrays
