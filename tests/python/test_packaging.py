"""Installing, as users do, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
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


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run_python("-m", "build", "--sdist", "--outdir", folder, ROOT)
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
    path = [str(folder), *(entry for entry in sys.path if entry.endswith("-packages"))]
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


def test_the_wheel_built_from_the_sdist(wheel, tmp_path):
    assert "-py3-none-linux" in wheel.name
    install(wheel, tmp_path)
    assert "suregrad" not in assert_runs_natively(tmp_path).stderr
    assert use(tmp_path, tmp_path / "bin" / "suregrad", "--version").stdout.startswith(
        "suregrad 0."
    )


def test_a_git_url_and_a_build_without_openmp(sdist, tmp_path):
    shutil.unpack_archive(sdist, tmp_path)
    repository = next(tmp_path.glob("suregrad-*"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--message", "all"]):
        run(*git, *command)
    folder = tmp_path / "site"
    install(
        f"git+file://{repository}", folder, "--config-settings=cmake.define.SUREGRAD_OPENMP=OFF"
    )
    assert_runs_natively(folder)
    warned = use(folder, "-c", f"import torch; torch.set_num_threads(2){USE}").stderr
    assert warned.count("built without OpenMP, so it runs on one thread") == 1


def test_without_a_c_compiler(sdist, tmp_path):
    install(sdist, tmp_path, CC="/no/compiler", CXX="/no/compiler")
    assert_runs_on_portable(tmp_path)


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
