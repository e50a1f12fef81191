"""Gives a set-up to each of the doctor's ways in: `diagnose`, `suregrad run` and `Monitor`."""

import tempfile
import textwrap
import warnings
from pathlib import Path

import suregrad
from suregrad.doctor.tools.script_steps import Script, check_script


def verdicts(report):
    return [(x.kind, x.severity) for x in report.findings]


def run_source(*parts, steps=2):
    """The report of `suregrad run` on this script."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text("\n".join(map(textwrap.dedent, parts)))
        return check_script(Script(script, steps=steps)).report


def train(setup, steps=1):
    """`setup.step` returns the loss, or else is a whole step."""
    for _ in range(steps):
        setup.optimizer.zero_grad()
        if (loss := setup.step()) is not None:
            loss.backward()
            setup.optimizer.step()


def run_setup(make, *arguments, steps=2):
    """The report of `suregrad run` on a script that makes this set-up and trains it."""
    source = f"""
    import sys
    from ways_in import train
    train(sys.modules[{make.__module__!r}].{make.__name__}(*{arguments!r}), 99)
    """
    return run_source(source, steps=steps)


def monitored(setup, steps=8):
    """The kind and severity of each warning of a Monitor, and then of its error."""
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with suregrad.Monitor(setup.model, setup.optimizer):
                train(setup, steps)
        except suregrad.TrainingError as error:
            errors = verdicts(error.report)
    texts = [str(x.message) for x in caught if x.category is suregrad.TrainingWarning]
    return [*((text.split()[1], "warning") for text in texts), *errors]


def found_by(way, make, *arguments):
    """The kind and severity of each finding, by "diagnose", "run" or "monitor"."""
    if way == "run":
        return verdicts(run_setup(make, *arguments))
    setup = make(*arguments)
    return monitored(setup) if way == "monitor" else verdicts(suregrad.diagnose(*setup))
