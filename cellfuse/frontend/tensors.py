"""ONNX element types and tensors as NumPy's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError
from onnx import SparseTensorProto, TensorProto, ValueInfoProto, helper, numpy_helper

from cellfuse.errors import ModelError, UnsupportedError

_NAMES = ["bool", "float16", "bfloat16", "float", "double"]
_NAMES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_CODES = {name: TensorProto.DataType.Value(name.upper()) for name in _NAMES}
DTYPES = {code: np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code in _CODES.values()}


def numpy_dtype(code: int) -> np.dtype:
    if code in DTYPES:
        return DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code).lower()}")


def value_info(name: str, dtype: np.dtype, shape: Sequence[int | str | None] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def to_array(tensor: TensorProto | SparseTensorProto) -> np.ndarray:
    if isinstance(tensor, SparseTensorProto):
        return _densify(tensor)
    numpy_dtype(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL or any(size < 0 for size in tensor.dims):
        raise ModelError(f"the tensor {tensor.name!r} of shape {list(tensor.dims)} holds no usable data")
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(
            f"the data of the tensor {tensor.name!r} does not fit its shape {list(tensor.dims)} ({error})"
        ) from None


def from_bytes(data: bytes) -> tuple[str, np.ndarray]:
    """The name and the values of a serialised TensorProto."""
    try:
        tensor = TensorProto.FromString(data)
    except DecodeError:
        raise ModelError("it is truncated, or is another kind of message") from None
    return tensor.name, to_array(tensor)


def _densify(tensor: SparseTensorProto) -> np.ndarray:
    values, indices = to_array(tensor.values), to_array(tensor.indices)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = (
            values
        )
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(f"the sparse tensor {tensor.values.name!r} is malformed ({error})") from None
    return dense
