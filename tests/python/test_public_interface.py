"""What has been released keeps working. released/ lists it, and lines are only ever added there.

`python tests/python/test_public_interface.py` writes the lists again.
"""

import contextlib
import inspect
import io
import re
from pathlib import Path

import pytest

import suregrad
from suregrad.cli import main
from suregrad.integrations.transformers import DoctorCallback

HERE = Path(__file__).parent


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def class_lines(name, kind):
    parent = next(base for base in kind.__mro__[1:] if not base.__name__.startswith("_"))
    yield f"class {name}({parent.__name__})"
    own = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("suregrad"):
            own.update({**dict.fromkeys(inspect.get_annotations(base)), **vars(base)})
    for member, value in own.items():
        if member in ("__init__", "__enter__", "__exit__") or not member.startswith("_"):
            full = f"{name}.{member}"
            yield signature(full, value) if inspect.isfunction(value) else full


def python_lines():
    exported = {name: getattr(suregrad, name) for name in suregrad.__all__}
    exported["integrations.transformers.DoctorCallback"] = DoctorCallback
    for name, value in exported.items():
        if inspect.isclass(value):
            yield from class_lines(name, value)
        else:
            yield signature(name, value) if callable(value) else name


def usage_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return printed.getvalue()


def command_lines():
    for command in ("", "run", "selftest", "inspect", "bench", "info"):
        usage = usage_of(*command.split()).partition("\n\n")[0]
        yield " ".join(["suregrad", *command.split(), *sorted(re.findall(r"--[\w-]+", usage))])


def c_lines():
    """The order of a struct's fields is part of the interface, so each has its number."""
    header = (HERE.parents[1] / "include/suregrad.h").read_text("utf-8")
    header = re.sub(r"/\*.*?\*/|\\\n", " ", header, flags=re.DOTALL)
    yield from re.findall(r"#define SG_MAX_DIMS \d+|#define SG_\w+", header)
    code = " ".join(re.sub(r"^#.*", "", header, flags=re.MULTILINE).split())
    for name, body in re.findall(r"typedef enum (\w+) \{(.*?)\}", code):
        yield from (f"{name}: {each.strip()}" for each in body.split(",") if each.strip())
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code):
        fields = body.split(";")[:-1]
        yield from (f"{name} {place}: {each.strip()}" for place, each in enumerate(fields))
    yield from re.findall(r"(?:SG_API|static inline) [^)]*\)", code)


LISTS = {"python.txt": python_lines, "commands.txt": command_lines, "c.txt": c_lines}


def listing(name):
    return list(dict.fromkeys(LISTS[name]()))


@pytest.mark.parametrize("name", LISTS)
def test_the_interface_is_the_released_one(name):
    assert listing(name) == (HERE / "released" / name).read_text("utf-8").splitlines()


if __name__ == "__main__":
    for name in LISTS:
        (HERE / "released" / name).write_text("".join(f"{line}\n" for line in listing(name)))
