"""Prints the machine and its software versions as JSON."""

import json
import os
import platform
import subprocess
from importlib import metadata

import psutil
import torch

from kvstore.tools.local_redis import find_redis

PACKAGES = (
    *("triton", "numpy", "numba", "transformers", "pytest"),
    *("grpcio", "protobuf", "pydantic", "cbor2", "redis", "click"),
)


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def output_of(*command: str) -> str | None:
    try:
        return subprocess.check_output(command, text=True, timeout=20).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def describe() -> dict[str, object]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    redis = find_redis()
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus],
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "driver": output_of(
                "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
            ),
            "redis-server": redis and output_of(redis, "--version"),
            **{package: version_of(package) for package in PACKAGES},
        },
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
