"""The command that builds this installation's C library anew.

Installing again does not: pip finds the requirement satisfied, or takes from its cache the wheel
that it built while there was no compiler.
"""

import importlib.util
import json
import shlex
import site
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

_PACKAGE = Path(__file__).parents[1]


def _local_path(url: str) -> Path | None:
    parts = urlsplit(url)
    if parts.scheme != "file":
        return None
    return Path(url2pathname(f"//{parts.netloc}{parts.path}" if parts.netloc else parts.path))


def _source(origin: dict[str, Any], version: str) -> list[str]:
    """What to install, from the record of where the package came from (direct_url.json)."""
    from_index = ["--no-binary", "suregrad", f"suregrad=={version}"]
    if "url" not in origin:
        return from_index
    url, path = origin["url"], _local_path(origin["url"])
    if path is not None and not path.exists():
        return from_index
    if urlsplit(url).path.endswith(".whl"):
        # A wheel holds no source, but an sdist may lie beside it.
        return ["--find-links", str(path.parent), *from_index] if path else from_index
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif path is not None and "subdirectory" not in origin:
        return [str(path)]
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return [url]


def _destination(folder: Path) -> list[str]:
    """The options that put the package where it is now."""
    if folder.resolve() in {Path(sysconfig.get_path(x)).resolve() for x in ("purelib", "platlib")}:
        return []
    if folder.resolve() == Path(site.getusersitepackages()).resolve():
        return ["--user"]
    return ["--upgrade", "--target", str(folder)]


def _installer(found: metadata.Distribution | None) -> list[str]:
    if found is not None and (found.read_text("INSTALLER") or "").strip() == "uv":
        return ["uv", "pip", "install", "--python", sys.executable, "--no-cache"]
    if importlib.util.find_spec("pip") is None:
        return ["pip", "--python", sys.executable, "install", "--no-cache-dir"]
    return [sys.executable, "-m", "pip", "install", "--no-cache-dir"]


def command(package: Path = _PACKAGE) -> str:
    """It touches no other package, and fails with the build's output if the build fails again."""
    checkout = package.parents[1]
    found = next(iter(metadata.distributions(name="suregrad", path=[str(package.parent)])), None)
    if found is None and (checkout / "include" / "suregrad.h").exists():
        found = next(iter(metadata.distributions(name="suregrad")), None)
        what = ["--editable", str(checkout)]
    elif found is None:
        what = [*_destination(package.parent), "--no-binary", "suregrad", "suregrad"]
    else:
        try:
            origin = json.loads(found.read_text("direct_url.json") or "{}")
        except ValueError:
            origin = {}
        what = [*_destination(package.parent), *_source(origin, found.version)]
    options = "--force-reinstall", "--no-deps", "--config-settings=wheel.cmake=true"
    words = [*_installer(found), *options, *what]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
