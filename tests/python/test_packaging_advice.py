"""What is installed for which user: the command that rebuilds, and the extras of `make`."""

import json
import runpy
import shlex
import site
import sys
import sysconfig
from pathlib import Path

import pytest

from suregrad.backends import rebuild

ROOT = Path(__file__).parents[2]
FROM_INDEX = ["--no-binary", "suregrad", "suregrad==1.2"]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it reads POSIX shell commands")


@pytest.fixture
def packages(tmp_path, monkeypatch):
    folder = tmp_path / "site packages"
    (folder / "suregrad-1.2.dist-info").mkdir(parents=True)
    record(folder, "METADATA", "Name: suregrad\nVersion: 1.2\n")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(folder))
    return folder


def record(packages, name, text):
    (packages / "suregrad-1.2.dist-info" / name).write_text(text)


def what_is_installed(folder):
    words = shlex.split(rebuild.command(folder / "suregrad"))
    assert {"--force-reinstall", "--no-deps"} <= set(words)
    assert {"--no-cache-dir", "--no-cache"} & set(words)
    return words[words.index("--config-settings=wheel.cmake=true") + 1 :]


def test_the_command_names_the_source_that_was_installed(packages, tmp_path):
    assert what_is_installed(packages) == FROM_INDEX
    sdist, wheel = tmp_path / "it's here.tar.gz", tmp_path / "suregrad.whl"
    sdist.touch()
    wheel.touch()
    git = {"url": "https://host/a.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    for origin, expected in [
        ({"url": tmp_path.as_uri(), "dir_info": {}}, [str(tmp_path)]),
        ({"url": sdist.as_uri()}, [str(sdist)]),
        ({"url": (tmp_path / "deleted").as_uri()}, FROM_INDEX),
        ({"url": wheel.as_uri()}, ["--find-links", str(tmp_path), *FROM_INDEX]),
        ({"url": "https://host/a.whl"}, FROM_INDEX),
        ({"url": "https://host/a.zip"}, ["https://host/a.zip"]),
        (git, ["git+https://host/a.git@abc"]),
        (git | {"subdirectory": "b"}, ["git+https://host/a.git@abc#subdirectory=b"]),
    ]:
        record(packages, "direct_url.json", json.dumps(origin))
        assert what_is_installed(packages) == expected
    record(packages, "direct_url.json", "{")
    assert what_is_installed(packages) == FROM_INDEX


def test_the_command_installs_where_the_package_is(packages, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: "/elsewhere")
    assert what_is_installed(packages) == ["--upgrade", "--target", str(packages), *FROM_INDEX]
    monkeypatch.setattr(site, "getusersitepackages", lambda: str(packages))
    assert what_is_installed(packages) == ["--user", *FROM_INDEX]


def test_an_editable_install_stays_editable():
    assert what_is_installed(ROOT / "python") == ["--editable", str(ROOT)]


def test_the_command_uses_an_installer_that_the_environment_has(packages, monkeypatch):
    def start():
        return shlex.split(rebuild.command(packages / "suregrad"))[:5]

    monkeypatch.setattr(rebuild.importlib.util, "find_spec", lambda name: True)
    assert start()[:4] == [sys.executable, "-m", "pip", "install"]
    monkeypatch.setattr(rebuild.importlib.util, "find_spec", lambda name: None)
    assert start()[:4] == ["pip", "--python", sys.executable, "install"]
    record(packages, "INSTALLER", "uv")
    assert start() == ["uv", "pip", "install", "--python", sys.executable]


@pytest.mark.parametrize(
    ("torch", "extra", "extras"),
    [
        ("2.4.1+cpu", "demo", "demo"),
        ("2.5.0a0+git1", "test", "demo,test"),
        ("2.10.0", "demo", "models"),
        ("2.16.0", "test", "test,engines"),
        ("", "demo", "models"),
    ],
)
def test_make_keeps_the_torch_that_is_installed(tmp_path, monkeypatch, torch, extra, extras):
    main = runpy.run_path(str(ROOT / "scripts/install.py"))["main"]
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").touch()
    asked = []

    def pip(command):
        if "--editable" in command:
            asked.append((command[-1], command[command.index("--constraint") + 1].read_text()))
        return 0

    monkeypatch.setattr("subprocess.check_output", lambda *_, **__: torch)
    monkeypatch.setattr("subprocess.call", pip)
    assert main(str(tmp_path), extra) == 0
    assert asked == [(f".[{extras}]", f"torch=={torch}\n" if torch else "")]
    monkeypatch.setattr("subprocess.check_output", lambda *_, **__: "2.4.0")
    with pytest.raises(SystemExit, match=r"has torch 2\.4\.0"):
        main(str(tmp_path), extra)
