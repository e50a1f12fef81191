"""The release's programs give what they gave, and its files open whole. See released/README.md."""

import functools
import json
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import suregrad
from suregrad.backends import library

RELEASED = Path(__file__).with_name("released")
STORED = RELEASED / "stored"
LONG = [pytest.param(x, marks=pytest.mark.sweep) for x in ("doctor", "trainer", "long_commands")]


@pytest.fixture(autouse=True)
def programs_find_each_other(monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "programs")


def run(program):
    return runpy.run_path(str(RELEASED / "programs" / f"{program}.py"))


def load(name):
    return torch.load(STORED / name, weights_only=False)


@functools.cache
def results():
    return load("results.pt")


def assert_keeps(now, then, where="results"):
    """A dict or a set may have grown. All else is the same, but for float32's rounding."""
    if isinstance(then, dict):
        assert now.keys() >= then.keys(), where
        for name, value in then.items():
            assert_keeps(now[name], value, f"{where}[{name!r}]")
    elif isinstance(then, set):
        assert then - now == set(), where
    elif isinstance(then, list):
        assert len(now) == len(then), f"{where} is {now}, and was {then}"
        for place, value in enumerate(then):
            assert_keeps(now[place], value, f"{where}[{place}]")
    elif isinstance(then, torch.Tensor | float):
        torch.testing.assert_close(now, then, rtol=2e-5, atol=1e-5, msg=lambda x: f"{where}: {x}")
    else:
        assert now == then, where


@pytest.mark.parametrize("program", ["losses", "lstm", "fused", "commands", *LONG])
def test_a_python_program_gives_what_it_gave(program):
    assert_keeps(run(program)["results"], results()[program])


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_a_c_program_with_the_old_header_prints_what_it_printed():
    def words(text):
        return [[x if x[0].isalpha() else float(x) for x in y.split()] for y in text.splitlines()]

    printed = run("store")["output_of_c"](Path(library.require()._name))
    assert_keeps(words(printed), words((STORED / "calls.txt").read_text()))


def test_the_shared_library_keeps_the_name_that_programs_were_linked_to():
    rules = (RELEASED.parents[2] / "cmake/install.cmake").read_text("utf-8")
    assert " SOVERSION 0)" in rules


def test_pickled_modules_have_their_options_and_give_their_values_and_gradients():
    use = run("store")["use"]
    calls = load("modules.pt")
    assert_keeps({name: use(*call) for name, call in calls.items()}, results()["modules"])
    for name, (module, *call) in calls.items():
        assert type(module).__name__ in repr(module)
        again = pickle.loads(pickle.dumps(module))
        assert_keeps(use(again, *call), results()["modules"][name], name)


def test_the_lstms_state_dict_loads_into_a_new_one():
    layer, state = suregrad.LSTM(6, 3), torch.load(STORED / "lstm_state_dict.pt", weights_only=True)
    layer.load_state_dict(state, strict=True)
    _, *call = load("modules.pt")["LSTM, defaults"]
    assert_keeps(run("store")["use"](layer, *call), results()["modules"]["LSTM, defaults"])


@pytest.mark.parametrize("name", ["healthy", "non_finite", "wrong_result"])
def test_a_json_report_becomes_a_report_again(name):
    then = json.loads((STORED / f"{name}.json").read_text("utf-8"))
    findings = [suregrad.Finding(**each) for each in then["findings"]]
    report = suregrad.Report(findings, unchecked=then["unchecked"], verified=then["verified"])
    assert_keeps(json.loads(report.to_json()), then)


def test_pickled_errors_open_with_their_reports():
    errors = pickle.loads((STORED / "errors.pickle").read_bytes())
    assert [type(x) for x in errors] == [getattr(suregrad, type(x).__name__) for x in errors]
    then = json.loads((STORED / "wrong_result.json").read_text("utf-8"))
    for error in errors[:2]:
        assert_keeps(json.loads(error.report.to_json()), then)
        assert "error: wrong_result" in str(error)
