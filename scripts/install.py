"""Installs this checkout, editable, into an environment that it creates if need be.

Usage: install.py ENVIRONMENT EXTRA [--constraint FILE]
"""

import importlib.util
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

OLDEST_TORCH = (2, 4, 1)
# The newest transformers and accelerate need this one. Older ones get the `demo` extra's versions.
TORCH_FOR_NEWEST_MODELS = (2, 6)
TORCH_VERSION = """
from importlib import metadata
print(next((each.version for each in metadata.distributions(name="torch")), ""))
"""


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def output(python: Path, code: str) -> str:
    return subprocess.check_output([python, "-c", code], text=True).strip()


def usable_torch_folder() -> Path | None:
    """Where this interpreter has a torch that is new enough."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    usable = numbers(metadata.version("torch")) >= OLDEST_TORCH
    return Path(spec.origin).parents[1] if usable else None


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


def choose_extras(extra: str, torch: str, constrained: bool) -> list[str]:
    """The extras that serve `extra` beside this version of torch, which is "" if there is none."""
    if constrained or (torch and numbers(torch) < TORCH_FOR_NEWEST_MODELS):
        return sorted({extra, "demo"})
    # The engines and trainers are tested in their newest versions only.
    return {"demo": ["models"], "test": ["test", "engines"]}.get(extra, [extra])


def main(environment: str, extra: str, *pip_options: str) -> int:
    python = Path(environment, "bin", "python")
    if not python.exists():
        create(Path(environment), reuse_torch=not pip_options)
    torch = output(python, TORCH_VERSION)
    if not torch:
        print(
            "torch is not installed, and PyPI's build is a download of several GB. To use one that "
            "you have, stop now and name its environment with VENV=/path/to/it",
            flush=True,
        )
    elif numbers(torch) < OLDEST_TORCH:
        sys.exit(
            f"{environment} has torch {torch}, but suregrad needs 2.4.1 or newer. Upgrade it, or "
            "name another environment with VENV=/path/to/one"
        )
    extras = choose_extras(extra, torch, constrained=bool(pip_options))
    with_trainers = "engines" in extras
    wanted = f"[{','.join(extras)}]"
    print(f"Installing suregrad{wanted} into {environment} ...", flush=True)
    install = [python, "-m", "pip", "install", "--quiet", *pip_options]
    with tempfile.TemporaryDirectory() as folder:
        # Left free, pip would replace the user's torch to suit the newest release of some package.
        keep_torch = Path(folder, "constraints.txt")
        keep_torch.write_text(f"torch=={torch}\n" if torch and not pip_options else "")
        status = subprocess.call([*install, "--constraint", keep_torch, "--editable", f".{wanted}"])
    if status or not with_trainers:
        return status
    # A folder of their own keeps their old torchao from peft and transformers.
    apart = ["--no-deps", "--upgrade", "--target", Path(environment, "trainers")]
    return subprocess.call([*install, *apart, "-r", Path(__file__).with_name("trainers.txt")])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
