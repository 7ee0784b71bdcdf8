"""Install kvrelay into a virtual environment. `make setup` and the Dockerfile run this.

Each step leaves a stamp of its inputs in the environment, and runs again only when they change.
"""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "requirements"
STANDIN = ROOT / "tests" / "standin"
PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))
EDITABLE_ON_CPU = ("dev", "bench", "newest")
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


class Environment:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.python = home / "bin" / "python"
        self.changed = False

    def create(self) -> None:
        if (self.home / "bin" / "pip").exists():
            return
        if sys.version_info[:2] not in PYTHONS:
            sys.exit(
                f"setup needs Python 3.11 to 3.14, and this is {platform.python_version()}. "
                "Name another, as in: make setup PYTHON=python3.12"
            )
        if subprocess.run([sys.executable, "-m", "venv", self.home]).returncode:
            sys.exit(f"cannot create {self.home}. On Debian and Ubuntu, install python3-venv")

    def install(self, source: Path, *attempts: list[str]) -> None:
        """Run `pip install` with each list of arguments until one works, unless already done."""
        stamp = self.home / "stamps" / "-".join(source.relative_to(ROOT).parts)
        inputs = hashlib.sha256(source.read_bytes() + repr(attempts).encode()).hexdigest()
        if stamp.exists() and stamp.read_text() == inputs:
            return
        print(f"Installing {source.relative_to(ROOT)} into {self.home}", flush=True)
        pip = [str(self.python), "-m", "pip", "install", "--quiet", "--no-compile"]
        if all(subprocess.run([*pip, *arguments]).returncode for arguments in attempts):
            sys.exit(f"pip could not install {source.relative_to(ROOT)}: see its message above")
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(inputs)
        self.changed = True

    def compile(self, *, editable: bool) -> None:
        """Engines start much sooner from bytecode, and pip would write it on one core."""
        print("Compiling bytecode", flush=True)
        # The status is ignored: some packages ship files meant for other versions of Python.
        compileall = ["-W", "ignore", "-m", "compileall", "-qq", "-j", "0"]
        # An editable install runs from the source, where PYTHONDONTWRITEBYTECODE may leave none.
        folders = [self.home / "lib", *ROOT.glob("*/kvrelay*")] if editable else [self.home / "lib"]
        subprocess.run([str(self.python), *compileall, *map(str, folders)])


def pinned(name: str) -> list[str]:
    return ["--no-deps", "--requirement", str(REQUIREMENTS / name)]


def install_vllm(environment: Environment, build: str) -> None:
    """Install the pinned `build`, "cpu" or "newest", beside PyTorch's CPU build."""
    torch = pinned("torch-cpu.txt")
    environment.install(
        REQUIREMENTS / "torch-cpu.txt", torch, [*torch, "--index-url", TORCH_CPU_INDEX]
    )
    for name in ("runtime.txt", f"vllm-{build}-needs.txt", f"vllm-{build}.txt"):
        environment.install(REQUIREMENTS / name, pinned(name))


def editable(folder: Path) -> list[str]:
    return ["--no-deps", "--no-build-isolation", "--editable", str(folder)]


def require_gpu() -> None:
    """Ask NVIDIA's driver, which takes a moment, before pip downloads several gigabytes."""
    advice = "Without one, `make gpu-rehearsal` runs the same engines' tests on stand-in kernels"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit(f"the GPU tests need an NVIDIA GPU, and this machine has no driver. {advice}")
    if status := driver.cuInit(0):
        sys.exit(
            "the GPU tests need an NVIDIA GPU, and the driver finds none that it can use "
            f"(CUDA error {status}): see nvidia-smi and CUDA_VISIBLE_DEVICES. {advice}"
        )


def install_for_gpu_tests(environment: Environment) -> None:
    """The makers' vLLM with all that it asks for, as on a user's machine."""
    # Its hash is left out, since pip would then want one for each dependency too.
    pin = (REQUIREMENTS / "vllm-newest.txt").read_text()
    [vllm] = [word for word in pin.split() if word.startswith("vllm==")]
    wanted = [vllm, "httpx", "pytest", "pytest-asyncio", "pytest-timeout"]
    environment.install(ROOT / "pyproject.toml", [*wanted, "--editable", f"{ROOT}[nixl]"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path, help="the virtual environment, created if missing")
    parser.add_argument(
        "flavor",
        choices=(*EDITABLE_ON_CPU, "cpu", "control", "gpu-tests", "gpu-host"),
        help="dev: editable, with CPU vLLM and the tools; bench: also the benchmarks' peers; "
        "newest: as dev, with the makers' newest vLLM on stand-in kernels; "
        "cpu: with CPU vLLM; control: with etcd's client and no vLLM; "
        "gpu-tests: editable, with the makers' newest vLLM on a GPU, NIXL and pytest; "
        "gpu-host: only what the offline GPU bundle expects to find",
    )
    arguments = parser.parse_args()
    host = f"{platform.system()} {platform.machine()}"
    if arguments.flavor == "gpu-tests":
        require_gpu()
    if arguments.flavor in (*EDITABLE_ON_CPU, "cpu") and host != "Linux x86_64":
        sys.exit(
            f"the pinned CPU build of vLLM is for Linux x86_64, and this is {host}. "
            "Install vLLM for this platform, then run `pip install .` in its environment"
        )

    environment = Environment(arguments.home.resolve())
    environment.create()
    project = ROOT / "pyproject.toml"
    if arguments.flavor == "control":
        pins = str(REQUIREMENTS / "runtime.txt")
        environment.install(project, ["--constraint", pins, f"{ROOT}[etcd]"])
    elif arguments.flavor == "gpu-tests":
        install_for_gpu_tests(environment)
    elif arguments.flavor == "gpu-host":
        packages = REQUIREMENTS / "gpu-host.txt"
        environment.install(packages, ["--requirement", str(packages)])
    elif arguments.flavor == "cpu":
        install_vllm(environment, "cpu")
        environment.install(project, ["--no-deps", str(ROOT)])
    else:
        install_vllm(environment, "newest" if arguments.flavor == "newest" else "cpu")
        environment.install(REQUIREMENTS / "dev.txt", pinned("dev.txt"))
        if arguments.flavor == "bench":
            environment.install(REQUIREMENTS / "bench.txt", pinned("bench.txt"))
        if arguments.flavor == "newest":
            environment.install(STANDIN / "pyproject.toml", editable(STANDIN))
        environment.install(project, editable(ROOT))
    if environment.changed:
        environment.compile(editable=arguments.flavor in (*EDITABLE_ON_CPU, "gpu-tests"))


if __name__ == "__main__":
    main()
