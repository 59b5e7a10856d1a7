"""Reads what `torch.save` wrote, without running its code.

`torch.load(weights_only=True)` refuses a whole file for one object that it does not know.
"""

import io
import os
import zipfile
from typing import IO, Any

import torch

from reknit.cli.checkpoints.formats import unpickling

_STORAGES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}


def load(file: IO[bytes], mapped: memoryview | None = None) -> Any:
    """Return the file's content on the CPU, with a `Foreign` in place of each object that is not data."""
    is_zip = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    if not is_zip:  # The format from before PyTorch 1.6.
        return torch.load(file, map_location="cpu", weights_only=True)
    sizes = _sizes_of_uncompressed(file)
    content = map_file(file) if mapped is None else mapped
    archive: Any = torch.PyTorchFileReader(file)
    if archive.has_record("byteorder") and archive.get_record("byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine; load it with PyTorch and save it again")
    storages: dict[str, Any] = {}

    def storage(reference: Any) -> Any:
        _, dtype, key, *_ = reference
        if not isinstance(dtype, torch.dtype):  # A quantized tensor's, which is left out.
            return None
        if key not in storages:
            offset = archive.get_record_offset(name := f"data/{key}")
            if name in sizes and offset % dtype.itemsize == 0:
                data: memoryview | bytearray = content[offset : offset + sizes[name]]
            else:
                data = bytearray(archive.get_record(name))
            storages[key] = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return storages[key]

    return unpickling.load(io.BytesIO(archive.get_record("data.pkl")), KNOWN, storage)


def map_file(file: IO[bytes]) -> memoryview:
    """Map a file. Unlike `mmap`, this keeps no descriptor, of which thousands of shards would run out."""
    path, size = f"/proc/self/fd/{file.fileno()}", os.fstat(file.fileno()).st_size
    return memoryview(torch.from_file(path, shared=False, size=size, dtype=torch.uint8).numpy().data)


def _sizes_of_uncompressed(file: IO[bytes]) -> dict[str, int]:
    with zipfile.ZipFile(file) as archive:
        stored = [each for each in archive.infolist() if each.compress_type == zipfile.ZIP_STORED]
    file.seek(0)
    return {each.filename.partition("/")[2]: each.file_size for each in stored}


def _tensor(
    storage: Any, offset: int, shape: Any, stride: Any, _grad: Any, _hooks: Any, flags: Any = None
) -> Any:
    tensor = torch.as_strided(storage, shape, stride, offset)
    if flags and flags.get("conj"):
        tensor = tensor.conj().resolve_conj()
    return -tensor if flags and flags.get("neg") else tensor


def _tensor_with_dtype(storage: Any, *arguments: Any) -> Any:
    typed = storage.view(arguments[5]) if storage.numel() else storage.to(arguments[5])
    return _tensor(typed, *arguments[:5], *arguments[6:])


def _parameter(data: Any, *_: Any) -> Any:
    return torch.nn.Parameter(data, requires_grad=False) if isinstance(data, torch.Tensor) else data


def _subclass(rebuild: Any, kind: Any, arguments: Any, _attributes: Any) -> Any:
    """Rebuild a tensor that has attributes. A subclass may give its numbers a meaning of its own."""
    return rebuild(*arguments) if unpickling.foreign_name(kind) == "torch.Tensor" else kind


KNOWN: dict[str, Any] = {
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}
