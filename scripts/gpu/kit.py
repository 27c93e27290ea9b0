"""Packs the wheels and the Redis that a GPU host with no network lacks, and unpacks them there."""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / ".gpu-kit"
PYTHON = "3.12"
# For the working tree and the kit together.
MAX_BYTES = 64 << 20
# conda-forge's build finds these libraries by a relative path, and needs only glibc besides.
REDIS_PACKAGES = ("redis-server=8", "openssl=3")
REDIS_FILES = ("bin/redis-server", "lib/libssl.so.3", "lib/libcrypto.so.3")


class KitError(Exception):
    pass


def pack() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "kit")
        download_wheels(kit)
        archive_redis(kit / "redis.tar.gz", Path(scratch, "redis"))
        sizes = check_size(ROOT, kit)
        shutil.rmtree(KIT, ignore_errors=True)
        shutil.move(kit, KIT)
    print(f"{KIT.name}/ is ready: {sizes}. Copy both, and run on the GPU host:")
    print("  python3 scripts/gpu/check.py gpu-results")


def download_wheels(kit: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(kit)]
    command += ["--only-binary=:all:", "--python-version", PYTHON]
    # pip matches each tag exactly, so name every glibc up to 2.28.
    for tag in ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))):
        command += ["--platform", f"{tag}_x86_64"]
    subprocess.run([*command, "-r", ROOT / "requirements/gpu-kit.txt"], check=True)


def archive_redis(path: Path, prefix: Path) -> None:
    """An archive keeps the program executable, also through a copy that drops file modes."""
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda:
        raise KitError("redis-server comes from conda-forge: install micromamba or conda")
    command = [conda, "create", "--quiet", "--yes", "--prefix", str(prefix)]
    command += ["--override-channels", "-c", "conda-forge", *REDIS_PACKAGES]
    subprocess.run(command, check=True, env=os.environ | {"CONDA_SUBDIR": "linux-64"})
    with tarfile.open(path, "w:gz", dereference=True) as archive:
        for name in REDIS_FILES:
            archive.add(prefix / name, name)


def check_size(tree: Path, kit: Path) -> str:
    """Counts the files that git does not ignore, and returns the sizes in words."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=tree, text=True).split("\0")
    tree_bytes = sum((tree / name).stat().st_size for name in names if (tree / name).is_file())
    kit_bytes = sum(path.stat().st_size for path in kit.iterdir())
    sizes = f"the tree is {tree_bytes / 2**20:.1f} MiB and the kit {kit_bytes / 2**20:.1f} MiB"
    if tree_bytes + kit_bytes > MAX_BYTES:
        raise KitError(
            f"{sizes}, but only {MAX_BYTES >> 20} MiB can be copied in all: "
            "remove large files from the tree, or have git ignore them"
        )
    return sizes


def unpack(kit: Path, target: Path) -> None:
    """Puts the packages in `target/site` and the programs in `target/bin`."""
    if not (kit / "redis.tar.gz").exists():
        raise KitError(
            f"there is no kit in {kit}: run `make gpu-kit` on a machine with a network and copy "
            "the folder here, or pass --no-kit if everything is installed"
        )
    here = f"Python {sys.version_info.major}.{sys.version_info.minor} on {platform.machine()}"
    if here != f"Python {PYTHON} on x86_64":
        raise KitError(f"the kit is for Python {PYTHON} on x86_64, and this is {here}")
    for wheel in kit.glob("*.whl"):
        with zipfile.ZipFile(wheel) as packages:
            packages.extractall(target / "site")
    with tarfile.open(kit / "redis.tar.gz") as archive:
        archive.extractall(target, filter="data")


if __name__ == "__main__":
    try:
        pack()
    except (KitError, subprocess.CalledProcessError) as error:
        sys.exit(f"No kit was made: {error}")
