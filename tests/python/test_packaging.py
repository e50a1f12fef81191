"""Installing, as users do, outside the checkout."""

import ctypes.util
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support import run, run_python

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(sys.platform != "linux", reason="it uses nm, and Linux's file names"),
]

USE = """
import torch, suregrad
print(suregrad.__file__, suregrad.backend_info()["backends"])
for dtype in (torch.float32, torch.float64):
    input = torch.ones(3, 2, dtype=dtype, requires_grad=True)
    loss = suregrad.linear_cross_entropy(input, torch.eye(2, dtype=dtype), torch.zeros(3).long())
    loss.backward()
    print(f"{loss.item():.4f} {input.grad[0, 0]:.4f}")
"""
RIGHT = "0.6931 -0.1667\n" * 2
PACKAGES = [entry for entry in sys.path if entry.endswith("-packages")]
JUNK = "notes.txt", "runs/model.pt", "python/suregrad/lib/libsuregrad.so", "tests/__pycache__/a.pyc"


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    checkout = folder / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "lib"))
    for junk in JUNK:
        (checkout / junk).parent.mkdir(exist_ok=True)
        (checkout / junk).touch()
    run_python("-m", "build", "--sdist", "--outdir", folder, checkout)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """pip builds it from the sdist, as it does to install one."""
    folder = tmp_path_factory.mktemp("wheel")
    run_python("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, sdist)
    return next(folder.glob("*.whl"))


def install(requirement, folder, *options, **environment):
    pip = ["-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", folder, *options]
    run_python(*pip, requirement, env={**os.environ, **environment})


def use(folder, *arguments):
    """-S keeps the editable install out of the way, and PYTHONPATH brings torch back."""
    path = [str(folder), *PACKAGES]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    return run_python("-S", *(arguments or ("-c", USE)), env=environment, cwd=folder.parent)


def assert_runs_natively(folder):
    result = use(folder)
    assert (
        result.stdout
        == f"{folder}/suregrad/__init__.py ['native', 'reference', 'portable']\n{RIGHT}"
    )
    return result


def assert_runs_on_portable(folder):
    result = use(folder)
    assert result.stdout == f"{folder}/suregrad/__init__.py ['portable']\n{RIGHT}"
    assert result.stderr.count("C library is not available") == 1


def files_under(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    return {str(x.relative_to(ROOT)) for x in paths if not {"__pycache__", "lib"} & {*x.parts[-2:]}}


def test_the_sdist_has_every_source_and_no_junk(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= {"CMakeLists.txt", "LICENSE", "Makefile", "README.md", "pyproject.toml"}
    assert names >= files_under("cmake", "docs", "examples", "include", "python", "scripts", "src")
    assert not names & set(JUNK)


def test_the_wheel_holds_the_package_and_one_library(wheel):
    assert "-py3-none-linux" in wheel.name
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    package = {name.removeprefix("python/") for name in files_under("python")}
    assert names == {*package, "suregrad/lib/libsuregrad.so"}


def test_auditwheel_accepts_the_wheel_as_it_is(wheel):
    """Which manylinux it is depends on the C library that it was built against."""
    pytest.importorskip("auditwheel")
    verdict = json.loads(run_python("-m", "auditwheel", "show", "--json", wheel).stdout)
    assert verdict["overall_tag"].startswith("manylinux_")
    assert not verdict["external_libs"]


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    install(wheel, folder)
    return folder


def test_the_wheel_built_from_the_sdist(installed):
    assert "suregrad" not in assert_runs_natively(installed).stderr
    version = use(installed, installed / "bin" / "suregrad", "--version").stdout
    assert re.match(r"suregrad \d+\.", version)


def test_the_wheel_needs_no_openmp_but_that_of_torch(installed):
    dynamic = run("readelf", "--dynamic", installed / "suregrad/lib/libsuregrad.so").stdout
    assert set(re.findall(r"NEEDED.*\[(\w+)", dynamic)) <= {"libc", "libm", "libpthread"}
    assert str(installed) in use(installed, ROOT / "scripts/check_install.py").stdout


THREADS_STARTED = """
import ctypes, os, resource, sys, types, torch, suregrad
from suregrad.backends import library, openmp

def threads_started(asked):
    context, before = library.Context(threads=asked), len(os.listdir("/proc/self/task"))
    assert library.require().sg_measure_peak(1, 0.01, ctypes.c_double(), context) == 0
    return len(os.listdir("/proc/self/task")) - before
"""


def test_the_wheel_runs_on_the_very_threads_of_torch_and_survives_a_limit(installed):
    program = """
torch.set_num_threads(3)
torch.ones(1 << 20).sum()
assert threads_started(3) == 0
assert threads_started(5) == 2
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (64 << 20), resource.RLIM_INFINITY))
assert threads_started(40) < 35
"""
    use(installed, "-c", THREADS_STARTED + program)


def test_the_wheel_runs_on_llvms_runtime_as_on_macos_and_windows(installed):
    if not (name := ctypes.util.find_library("omp") or ctypes.util.find_library("omp5")):
        pytest.skip("LLVM's OpenMP runtime is not installed")
    program = """
llvm = ctypes.CDLL(sys.argv[1])
assert not openmp.lend(library.require(), types.SimpleNamespace())
assert threads_started(4) == 0
assert openmp.lend(library.require(), llvm) and threads_started(3) == 2
llvm.GOMP_parallel = None  # as on Windows
assert openmp.lend(library.require(), llvm) and threads_started(6) == 3
"""
    use(installed, "-c", THREADS_STARTED + program, name)


class User:
    """A new environment that sees our torch, with a cache and an index of its own."""

    def __init__(self, folder, index):
        self.folder, self.python = folder, folder / "env/bin/python"
        run_python("-m", "venv", "--without-pip", folder / "env")
        self.packages = next(folder.glob("env/lib/*/site-packages"))
        (self.packages / "torch.pth").write_text("\n".join(PACKAGES))
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            "PIP_CACHE_DIR": str(folder / "cache"),
            "PIP_FIND_LINKS": str(index),
            "PIP_NO_INDEX": "1",
            "SKBUILD_CMAKE_BUILD_TYPE": "None",  # unoptimised, which compiles much faster
        }

    def run(self, *arguments, **variables):
        return run(self.python, *arguments, env=self.environment | variables, cwd=self.folder)

    def install(self, *arguments, **variables):
        pip = "-m", "pip", "install", "--force-reinstall", "--no-deps"
        return self.run(*pip, *arguments, **variables)

    def use(self):
        return self.run("-c", f"import torch; torch.set_num_threads(2){USE}")

    def follow(self, warning, **variables):
        """Types the command that the warning gives."""
        (command,) = re.findall(r"with:\n +(.*)", warning)
        where = {"env": self.environment | variables, "cwd": self.folder}
        return subprocess.run(command, shell=True, capture_output=True, text=True, **where)

    def assert_mended_by(self, warning):
        followed = self.follow(warning)
        assert followed.returncode == 0, followed.stdout + followed.stderr
        assert re.search(r"Successfully installed suregrad-\S+$", followed.stdout, re.MULTILINE)
        result = self.use()
        assert result.stdout.endswith(f"['native', 'reference', 'portable']\n{RIGHT}")
        assert result.stdout.startswith(str(self.folder))
        assert "suregrad" not in result.stderr


@pytest.fixture(scope="module")
def index(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    run_python("-m", "pip", "download", "--dest", folder, "scikit-build-core", "cmake", "ninja")
    shutil.copy(sdist, folder)
    return folder


@pytest.fixture
def user(tmp_path, index):
    return User(tmp_path / "a home", index)


def test_the_advice_after_installing_without_a_compiler_gets_past_pips_cache(user):
    user.install("suregrad", CC="/no/compiler")
    assert "Using cached suregrad" in user.install("suregrad").stdout
    result = user.use()
    assert result.stdout == f"{user.packages}/suregrad/__init__.py ['portable']\n{RIGHT}"
    assert result.stderr.count("C library is not available") == 1

    still_without = user.follow(result.stderr, CC="/no/compiler")
    assert still_without.returncode != 0
    assert "/no/compiler" in still_without.stdout + still_without.stderr
    user.assert_mended_by(result.stderr)


def test_the_advice_for_a_git_url_built_without_openmp(user, sdist, tmp_path):
    shutil.unpack_archive(sdist, tmp_path)
    repository = next(tmp_path.glob("suregrad-*"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--message", "all"]):
        run(*git, *command)
    user.install(f"git+file://{repository}", "--config-settings=cmake.define.SUREGRAD_OPENMP=OFF")
    result = user.use()
    assert result.stdout.endswith(f"['native', 'reference', 'portable']\n{RIGHT}")
    assert result.stderr.count("built without OpenMP, so it runs on one thread") == 1
    user.assert_mended_by(result.stderr)


def test_with_a_library_that_will_not_load(wheel, tmp_path):
    install(wheel, tmp_path)
    (tmp_path / "suregrad" / "lib" / "libsuregrad.so").write_text("not a library")
    assert_runs_on_portable(tmp_path)
    named = "import pytest, torch, suregrad\nwith pytest.raises(suregrad.BackendError):\n"
    named += "    suregrad.cross_entropy(torch.ones(2), torch.tensor(0), backend='native')"
    use(tmp_path, "-c", named)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    build, prefix = tmp_path_factory.mktemp("build"), tmp_path_factory.mktemp("prefix")
    run("cmake", "-S", ROOT, "-B", build, "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", build, "--parallel", os.cpu_count())
    run("cmake", "--install", build, "--prefix", prefix)
    return prefix


def assert_trains(program, **keywords):
    losses = [float(line.split()[-1]) for line in run(program, **keywords).stdout.splitlines()]
    assert losses[0] == pytest.approx(6.9078)  # ln 1000
    assert losses[-1] < 0.1


@pytest.mark.parametrize("language", ["C", "CXX"])
def test_an_outside_cmake_project_links_both_libraries(prefix, tmp_path, language):
    if language == "CXX" and not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    definitions = {
        "CMAKE_PREFIX_PATH": prefix,
        "LANGUAGE": language,
        "EXAMPLE": ROOT / "examples/loss.c",
    }
    run(
        "cmake",
        "-S",
        ROOT / "tests/consumer",
        "-B",
        tmp_path,
        *(f"-D{k}={v}" for k, v in definitions.items()),
    )
    run("cmake", "--build", tmp_path)
    assert_trains(tmp_path / "with_suregrad")
    assert_trains(tmp_path / "with_suregrad_static")


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="there is no pkg-config")
def test_pkg_config(prefix, tmp_path):
    environment = {**os.environ, "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = run("pkg-config", "--cflags", "--libs", "suregrad", env=environment).stdout.split()
    run("cc", "-std=c11", ROOT / "examples/loss.c", "-o", tmp_path / "loss", *flags)
    assert_trains(tmp_path / "loss", env={"LD_LIBRARY_PATH": f"{prefix}/lib"})


def test_only_what_the_header_declares_is_exported(prefix):
    symbols = run("nm", "--dynamic", "--defined-only", prefix / "lib/libsuregrad.so").stdout
    declarations = (ROOT / "include/suregrad.h").read_text().split("\nSG_API ")[1:]
    declared = {text.partition("(")[0].split()[-1].lstrip("*") for text in declarations}
    assert {line.split()[-1] for line in symbols.splitlines()} == declared


def test_the_language_model_in_plain_c(prefix, tmp_path):
    environment = {**os.environ, "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = run("pkg-config", "--cflags", "--libs", "suregrad", env=environment).stdout.split()
    program, source = tmp_path / "model", ROOT / "examples/language_model.c"
    run(
        "cc", "-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", source, "-o", program, *flags, "-lm"
    )

    def train(content):
        if content is not None:
            (tmp_path / "text").write_bytes(content)
        command, libraries = (
            [program, tmp_path / "text", "30"],
            {"LD_LIBRARY_PATH": f"{prefix}/lib"},
        )
        return subprocess.run(command, capture_output=True, text=True, env=libraries)

    text = (ROOT / "LICENSE").read_text()
    for content, words in (
        (None, "No such file"),
        (b" \r\n", "empty"),
        (text.encode("utf-16"), "UTF-8"),
    ):
        result = train(content)
        assert (result.returncode, words in result.stderr) == (2, True)
    printed = train(text.encode()).stdout
    first, *_, last = map(float, re.findall(r"perplexity +(\S+)", printed))
    assert last < 0.05 * first
    assert "A sample: MIT" in printed
    assert train(text.replace("\n", "\x1b\r\n").encode("utf-8-sig")).stdout == printed
