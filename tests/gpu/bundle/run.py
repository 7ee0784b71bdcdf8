"""Run kvrelay's GPU tests, given only Python 3.12, torch, triton and transformers.

It unpacks itself into a virtual environment, and changes nothing outside that folder. Arguments
that it does not know go to pytest, as in: python3 kvrelay-gpu.pyz -k graphs
"""

import argparse
import contextlib
import hashlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

FROM_THE_HOST = ("torch", "triton", "transformers")
IF_THE_HOST_HAS = ("nixl",)
SITE_PACKAGES = "lib/python3.12/site-packages"
# For each --device: the platform plug-in of vLLM, and the tests.
DEVICES = {
    "cuda": ("uncompiled", "tests/gpu"),
    "standin": ("standin", "tests/gpu"),
    "none": ("no_device", "tests/gpu/bundle/dry_run.py"),
}
SCRIPT = "#!{python}\nfrom {module} import main\nif __name__ == '__main__':\n    main()\n"


def check_host(device):
    if sys.version_info[:2] != (3, 12) or sys.platform != "linux":
        sys.exit(f"the bundle is for Python 3.12 on Linux, and this is {sys.version}")
    try:
        print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in FROM_THE_HOST))
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"the bundle needs {error.name}, which is not installed for {sys.executable}")
    # Without this, a host whose torch cannot use its GPU would skip every test, and pass.
    probe = "import torch; torch.ones(1, device='cuda'); print(torch.cuda.get_device_name())"
    if device == "cuda" and subprocess.run([sys.executable, "-c", probe]).returncode:
        sys.exit("the tests need an NVIDIA GPU, and torch cannot use one here: see above")


def host_packages():
    """The packages that are taken from the host, with all that they depend on."""
    from packaging.requirements import Requirement  # It comes with transformers.

    found, seen = {}, set()
    wanted = [(name, "") for name in FROM_THE_HOST + IF_THE_HOST_HAS]
    while wanted:
        name, extra = entry = wanted.pop()
        for package in list(importlib.metadata.distributions(name=name))[:1]:
            if entry not in seen:
                seen.add(entry)
                found[package.name] = package
                for need in map(Requirement, package.requires or ()):
                    if not need.marker or need.marker.evaluate({"extra": extra}):
                        wanted += [(need.name, each) for each in ("", *need.extras)]
    return found.values()


def link_host_packages(folder):
    """vLLM and transformers use many a package if it is there. Hiding whatever else the host has
    keeps a run the same as its rehearsal."""
    folder.mkdir()
    for package in host_packages():
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            with contextlib.suppress(FileExistsError):  # Several packages share `nvidia`.
                (folder / name).symlink_to(package.locate_file(name))


def declare(home, name, version, entry_points):
    """Make a distribution known, as pip would."""
    info = home / SITE_PACKAGES / f"{name}-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in entry_points.items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)


def extract(bundle, name, folder):
    with bundle.open(name) as packed, tarfile.open(fileobj=packed, mode="r|xz") as archive:
        archive.extractall(folder, filter="data")


def install_packages(bundle, home):
    """A later run reuses the environment, with its bytecode and its compiled kernels."""
    if (home / "installed").exists():
        return
    venv.create(home, symlinks=True, clear=True)
    extract(bundle, "packages.tar.xz", home / SITE_PACKAGES)
    link_host_packages(home / "host")
    vllm = home / "bin/vllm"
    vllm.write_text(SCRIPT.format(python=home / "bin/python", module="vllm.entrypoints.cli.main"))
    vllm.chmod(0o755)
    (home / "installed").touch()


def install_kvrelay(bundle, home, plugin):
    tree = home / "kvrelay"
    shutil.rmtree(tree, ignore_errors=True)
    extract(bundle, "kvrelay.tar.xz", tree)
    settings = tomllib.loads((tree / "pyproject.toml").read_text())
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    path = [(tree / package).parent for package in packages]
    path += [tree / "tests/standin", tree / "tests/gpu/bundle/plugins", home / "host"]
    (home / SITE_PACKAGES / "bundle.pth").write_text("".join(f"{folder}\n" for folder in path))
    declare(home, "kvrelay", settings["project"]["version"], settings["project"]["entry-points"])
    declare(home, "plugin", "0", {"vllm.platform_plugins": {plugin: f"{plugin}:activate"}})


def run_tests(home, device, arguments, seconds):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {
        "KVRELAY_TESTS_DEVICE": device,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "TRITON_CACHE_DIR": str(home / "triton-cache"),
    }
    pytest = [home / "bin/python", "-m", "pytest", "--verbose", "--tb=short", "--durations=5"]
    pytest += [f"--basetemp={home / 'tmp'}", f"--junitxml={home / 'tmp/results.xml'}"]
    with subprocess.Popen([*pytest, *arguments], cwd=home / "kvrelay", env=env) as tests:
        try:
            return tests.wait(seconds)
        except subprocess.TimeoutExpired:
            # Interrupted, pytest still stops its engines and reports what it has seen.
            tests.send_signal(signal.SIGINT)
            tests.wait()
            print(f"Stopped after {seconds} s. Choose fewer tests with -k, or raise --seconds.")
            return 1


def keep_logs(home, path):
    with tarfile.open(path, "w:gz") as archive:
        for log in sorted([*home.glob("tmp/**/*.log"), *home.glob("tmp/*.xml")]):
            if not log.parent.is_symlink():
                archive.add(log, log.relative_to(home / "tmp"))
    print(f"The results and the engines' logs are in {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--into", type=Path, default=Path(), help="where to make the environment (default: here)")
    add("--logs", type=Path, default=Path("kvrelay-gpu-logs.tar.gz"), help="default: %(default)s")
    add("--seconds", type=int, default=510, help="when to stop the tests (default: %(default)s)")
    add(
        "--device",
        choices=DEVICES,
        default="cuda",
        help="to rehearse on a CPU: standin runs the engines' tests on stand-in kernels, and none "
        "takes the CUDA path without launching a kernel",
    )
    arguments, for_pytest = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    check_host(arguments.device)

    plugin, tests = DEVICES[arguments.device]
    with zipfile.ZipFile(Path(__file__).parent) as bundle:
        contents = f"{bundle.getinfo('packages.tar.xz').CRC} {sys.prefix}".encode()
        home = arguments.into.resolve() / f"kvrelay-gpu-{hashlib.sha256(contents).hexdigest()[:8]}"
        print(f"Unpacking into {home}")
        install_packages(bundle, home)
        install_kvrelay(bundle, home, plugin)
    status = run_tests(home, arguments.device, [tests, *for_pytest], arguments.seconds)
    keep_logs(home, arguments.logs)
    sys.exit(status)


if __name__ == "__main__":
    main()
