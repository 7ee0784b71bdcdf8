"""Build one file that runs tests/gpu on a host with no network. `make gpu-bundle` runs this.

The file is a zip that Python can run. It holds `run.py` as its `__main__.py`, and two archives:

    packages.tar.xz   vLLM without its compiled code, and requirements/gpu-bundle.txt
    kvrelay.tar.xz    the working tree
"""

import argparse
import hashlib
import io
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
REQUIREMENTS = ROOT / "requirements"
LIMIT = 55 << 20

PINS = ("runtime.txt", "vllm-newest-needs.txt", "dev.txt")
# pip matches a wheel's tag exactly, so every glibc up to that of Ubuntu 22.04 is named.
PLATFORMS = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
FOR_THE_HOST = ["--python-version=3.12", *(f"--platform={name}_x86_64" for name in PLATFORMS)]
# vLLM's compiled modules, its Rust server, and the sources of kernels that it builds on demand.
LEFT_OUT = re.compile(r"vllm/(.*\.so$|vllm-rs$|third_party/(deep_gemm|fmha_sm100|tml_fa4)/)")


def requirements(name):
    lines = (REQUIREMENTS / name).read_text().splitlines()
    return [line.partition(";")[0] for line in lines if line[:1].isalpha()]


def carried():
    """The pin of each package that the bundle carries beside vLLM."""
    pins = {pin.partition("==")[0]: pin for name in PINS for pin in requirements(name)}
    names = requirements("gpu-bundle.txt")
    if unpinned := [name for name in names if name not in pins]:
        sys.exit(f"gpu-bundle.txt names {', '.join(unpinned)}, which none of {PINS} pins")
    return [pins[name] for name in names]


def download(folder, *what):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, *FOR_THE_HOST, "--dest", folder, *what]).returncode:
        sys.exit("pip could not download the bundle's packages: see its message above")


def unpack_into(archive, wheel):
    for member in wheel.infolist():
        if not member.is_dir() and not LEFT_OUT.match(member.filename):
            entry = tarfile.TarInfo(member.filename)
            entry.size = member.file_size
            archive.addfile(entry, wheel.open(member))


def packages(cache):
    """Compressing takes minutes, so the archive is kept until its recipe changes."""
    pins, vllm = carried(), REQUIREMENTS / "vllm-newest.txt"
    recipe = repr([pins, vllm.read_text(), FOR_THE_HOST, LEFT_OUT.pattern])
    path = cache / f"packages-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}.tar.xz"
    if not path.exists():
        print("Downloading and compressing the packages", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            download(folder, *pins)
            download(folder, "--requirement", vllm)  # Apart, because it alone has a hash.
            draft = Path(folder, path.name)
            with tarfile.open(draft, "w:xz", preset=2) as archive:
                for file in sorted(Path(folder).glob("*.whl")):
                    with zipfile.ZipFile(file) as wheel:
                        unpack_into(archive, wheel)
            draft.rename(path)
    return path.read_bytes()


def working_tree():
    git = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(git, cwd=ROOT, text=True).split("\0")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as archive:
        for name in names:
            if (ROOT / name).is_file():
                archive.add(ROOT / name, name)
    return packed.getvalue()


def write(path, members):
    """Write the bundle, or leave none if it is too large."""
    with zipfile.ZipFile(path, "w") as bundle:
        for name, content in members.items():
            bundle.writestr(name, content)
    size = path.stat().st_size
    if size >= LIMIT:
        path.unlink()
        sys.exit(f"the bundle takes {size / 2**20:.1f} MiB, and must stay under {LIMIT >> 20}")
    print(f"{path}: {size / 2**20:.1f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="the file to write")
    path = parser.parse_args().bundle
    members = {
        "__main__.py": (HERE / "run.py").read_bytes(),
        "packages.tar.xz": packages(path.parent / "gpu-bundle-cache"),
        "kvrelay.tar.xz": working_tree(),
    }
    write(path, members)


if __name__ == "__main__":
    main()
