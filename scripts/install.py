"""Installs this checkout, editable, into an environment that it creates if need be.

Usage: install.py ENVIRONMENT EXTRA [--constraint FILE]
"""

import importlib.util
import subprocess
import sys
from importlib import metadata
from pathlib import Path


def output(python: Path, code: str) -> str:
    return subprocess.check_output([python, "-c", code], text=True).strip()


def usable_torch_folder() -> Path | None:
    """Where this interpreter has a torch that is new enough."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = metadata.version("torch").partition("+")[0].split(".")
    numbers = [int(part) for part in version[:3] if part.isdigit()]
    return Path(spec.origin).parents[1] if numbers >= [2, 4, 1] else None


def create(environment: Path, reuse_torch: bool) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("suregrad needs Python 3.10 or newer. Name one with PYTHON=python3.12")
    if subprocess.call([sys.executable, "-m", "venv", environment]) != 0:
        (environment / "bin" / "python").unlink(missing_ok=True)
        sys.exit("Install Python's venv module, or name an environment with VENV=/path/to/one")
    if reuse_torch and (folder := usable_torch_folder()):
        # Unlike --system-site-packages, a .pth file also reaches a torch in another venv.
        code = "import sysconfig; print(sysconfig.get_path('purelib'))"
        packages = Path(output(environment / "bin" / "python", code))
        (packages / "zz_installed_torch.pth").write_text(f"{folder}\n")
        print(f"Reusing the torch in {folder}.", flush=True)


def main(environment: str, extra: str, *pip_options: str) -> int:
    python = Path(environment, "bin", "python")
    if not python.exists():
        create(Path(environment), reuse_torch=not pip_options)
    if output(python, "import importlib.util as u; print(u.find_spec('torch'))") == "None":
        print(
            "torch is not installed, and PyPI's build is a download of several GB. To use one that "
            "you have, stop now and name its environment with VENV=/path/to/it",
            flush=True,
        )
    # The engines and trainers are tested in their newest versions, so not under constraints.
    with_trainers = extra == "test" and not pip_options
    extra += ",engines" * with_trainers
    print(f"Installing suregrad[{extra}] into {environment} ...", flush=True)
    install = [python, "-m", "pip", "install", "--quiet", *pip_options]
    status = subprocess.call([*install, "--editable", f".[{extra}]"])
    if status or not with_trainers:
        return status
    # A folder of their own keeps their old torchao from peft and transformers.
    apart = ["--no-deps", "--upgrade", "--target", Path(environment, "trainers")]
    return subprocess.call([*install, *apart, "-r", Path(__file__).with_name("trainers.txt")])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
