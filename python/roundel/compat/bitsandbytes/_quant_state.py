"""What goes with quantized codes, and its form in checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.types import Device

from roundel.io.foreign import bitsandbytes_state

_PLAIN_KEYS = ("quant_type", "absmax", "blocksize", "quant_map", "dtype", "shape")
_NESTED_KEYS = (
    "nested_absmax",
    "nested_blocksize",
    "nested_quant_map",
    "nested_dtype",
    "nested_offset",
)
_PACKED = bitsandbytes_state.KEY.rpartition(".")[2]


class QuantState:
    """The absmax of each block, the table, and the shape and dtype of the source.

    In a nested state `absmax` holds codes, which `state2` decodes to the absmax less `offset`.
    """

    __module__ = "roundel.compat.bitsandbytes.functional"  # Pickles name the public path.

    valid_quant_types: ClassVar = tuple(bitsandbytes_state.ELEMENTS)
    valid_qs_type_keys: ClassVar = [_PACKED + name for name in valid_quant_types]
    valid_qs_keys: ClassVar = [*_PLAIN_KEYS, *_NESTED_KEYS, "quant_state"]

    def __init__(
        self,
        absmax: Tensor,
        shape: torch.Size | None = None,
        code: Tensor | None = None,
        blocksize: int | None = None,
        quant_type: str | None = None,
        dtype: torch.dtype | None = None,
        offset: Tensor | None = None,
        state2: QuantState | None = None,
    ) -> None:
        self.absmax, self.shape, self.code, self.blocksize = absmax, shape, code, blocksize
        self.quant_type, self.dtype, self.offset, self.state2 = quant_type, dtype, offset, state2
        self.nested = state2 is not None

    def __getitem__(self, idx: int | slice) -> Any:
        nested = [self.offset, self.state2] if self.nested else None
        return [self.absmax, self.shape, self.dtype, self.blocksize, nested, self.quant_type][idx]

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """The fields by name. If `packed`, a 4-bit state gives only tensors, one of them JSON."""
        shape = None if self.shape is None else tuple(self.shape)
        plain = self.quant_type, self.absmax, self.blocksize, self.code, _name(self.dtype), shape
        fields: dict[str, Any] = dict(zip(_PLAIN_KEYS, plain, strict=True))
        if (inner := self.state2) is not None:
            assert inner.code is not None
            assert self.offset is not None
            # safetensors refuses tensors that share memory, as the maps of many states may.
            code, offset = inner.code.clone(), float(self.offset)
            nested = inner.absmax, inner.blocksize, code, _name(inner.dtype), offset
            fields.update(zip(_NESTED_KEYS, nested, strict=True))
        if not packed or self.quant_type is None:
            return fields
        others = {key: fields.pop(key) for key in list(fields) if not torch.is_tensor(fields[key])}
        text = torch.tensor(
            list(bitsandbytes_state.encode(others)), dtype=torch.uint8, device="cpu"
        )
        return {**fields, bitsandbytes_state.KEY + self.quant_type: text}

    @classmethod
    def from_dict(cls, qs_dict: Mapping[str, Any], device: Device) -> QuantState:
        """The inverse of `as_dict`, in either form. Keys may keep a prefix, such as "weight."."""
        fields = {key.rpartition(".")[2]: value for key, value in qs_dict.items()}
        if len(fields) != len(qs_dict):
            raise ValueError(f"qs_dict has the keys of several tensors: {list(qs_dict)!r:.200}")
        for key in cls.valid_qs_type_keys:
            if key in fields:
                fields.update(_read_json(fields.pop(key), key))
        nested = any(key in fields for key in _NESTED_KEYS)
        expected = {*_PLAIN_KEYS, *(_NESTED_KEYS if nested else ())}
        if missing := expected - fields.keys():
            raise ValueError(f"qs_dict lacks {sorted(missing)}")
        if unknown := fields.keys() - expected:
            raise ValueError(f"qs_dict has unknown keys: {sorted(unknown)!r:.200}")

        stored = bitsandbytes_state.read(fields)
        offset = state2 = None
        if stored.nested is not None:
            offset = torch.tensor(stored.nested.offset, dtype=torch.float32)
            state2 = cls(
                fields["nested_absmax"],
                code=fields["nested_quant_map"],
                blocksize=stored.nested.blocksize,
                dtype=getattr(torch, stored.nested.dtype),
            )
        state = cls(
            fields["absmax"],
            shape=None if stored.shape is None else torch.Size(stored.shape),
            code=fields["quant_map"],
            blocksize=stored.blocksize,
            quant_type=fields["quant_type"],
            dtype=getattr(torch, stored.dtype),
            offset=offset,
            state2=state2,
        )
        state.to(device)
        return state

    def to(self, device: Device) -> None:
        """Move the tensors, in place."""
        for name in "absmax", "code", "offset":
            if isinstance(tensor := getattr(self, name), Tensor):
                setattr(self, name, tensor.to(device))
        if self.state2 is not None:
            self.state2.to(device)

    def __eq__(self, other: object) -> bool:
        """As in bitsandbytes, `absmax` and `code` need only be close."""
        return (
            isinstance(other, QuantState)
            and all(
                getattr(self, name) == getattr(other, name)
                for name in ("shape", "dtype", "blocksize", "quant_type", "offset", "state2")
            )
            and _close(self.absmax, other.absmax)
            and _close(self.code, other.code)
        )


def _close(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, atol=1e-6)


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def _read_json(text: object, key: str) -> dict[str, Any]:
    if not isinstance(text, Tensor) or text.dtype != torch.uint8:
        raise ValueError(f"{key} must be a uint8 tensor that holds a JSON object")
    return bitsandbytes_state.decode(key, text.numel(), lambda: bytes(text.flatten().tolist()))
