"""Named tensors and a manifest in checked files."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

VERSION = 1
_PAGE_WORDS = 512


def metadata_for(tensors: dict[str, Tensor], manifest: dict[str, Any]) -> dict[str, str]:
    text = json.dumps({**manifest, "checksums": {n: _checksum(t) for n, t in tensors.items()}})
    metadata = {"format": "torch_gemm", "version": str(VERSION), "manifest": text}
    return metadata | {"checksum": str(zlib.crc32(text.encode()))}


def write(path: Path, tensors: dict[str, Tensor], manifest: dict[str, Any]) -> None:
    """The old file is replaced at once or not at all, and lives on for whoever has it mapped."""
    from safetensors.torch import save_file

    metadata = metadata_for(tensors, manifest)
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        save_file(tensors, draft, metadata)
        draft.chmod(mode)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)


def read(paths: list[Path], format: str = "torch_gemm") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Of one file, or of shards that each have the whole manifest.

    The tensors are mapped, and copied only page by page as they are written to.
    """
    tensors: dict[str, Tensor] = {}
    for path in paths:
        some, manifest = _open(path, format)
        tensors |= some
    checksums, source = manifest.pop("checksums"), paths[0].parent if paths[1:] else paths[0]
    for name in sorted({*checksums, *tensors}):
        if name not in tensors or checksums.get(name) != _checksum(tensors[name]):
            raise ValueError(f"{source} has been altered: '{name}' fails its checksum")
    return tensors, manifest


def _open(path: Path, format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt", device="cpu") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or no safetensors file: {error}") from error
    if metadata.get("format") != format or "version" not in metadata:
        writer = "torch_gemm.save" if format == "torch_gemm" else "a model with a FastGemmConfig"
        raise ValueError(f"{path} was not written by {writer}")
    if (version := metadata.get("version")) != str(VERSION):
        raise ValueError(f"{path} has file version {version}, which needs a newer torch_gemm")
    text = metadata.get("manifest", "")
    if metadata.get("checksum") != str(zlib.crc32(text.encode())):
        raise ValueError(f"{path} has been altered: its manifest fails its checksum")
    return tensors, json.loads(text)


def _checksum(tensor: Tensor) -> int:
    """At the speed of memory. It starts no threads, which would hang a worker forked later."""
    data = tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.zeros(0, "u1")
    pages, rest = np.split(data, [len(data) - len(data) % (8 * _PAGE_WORDS)])
    sums = pages.view("<u8").reshape(-1, _PAGE_WORDS).sum(1)
    kind = f"{tensor.dtype}{list(tensor.shape)}".encode()
    return zlib.crc32(kind + sums.tobytes() + rest.tobytes())
