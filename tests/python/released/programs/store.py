"""Writes ../stored. It is run with a release's package and library, never with a checkout's.

Usage: python store.py
"""

import functools
import pickle
import runpy
import subprocess
import tempfile
from pathlib import Path

import torch
from fixed import filled, labels, values, with_gradients
from torch import nn
from torch.nn import functional as F

import suregrad

HERE = Path(__file__).parent
STORED = HERE.with_name("stored")
PROGRAMS = "losses", "lstm", "fused", "commands", "doctor", "trainer", "long_commands"
ATTRIBUTES = (
    "reduction ignore_index label_smoothing logit_scale softcap z_loss shift memory_budget backend "
    "weight num_chunks input_size hidden_size batch_first forget_bias dropout zoneout "
    "return_state_sequence training"
)


def use(module, input, arguments, keywords):
    """Its attributes and state, and in evaluation its results and every gradient."""
    found = {name: getattr(module, name) for name in ATTRIBUTES.split() if hasattr(module, name)}
    holder = getattr(module, "head", module)
    leaves = [x for x in (input, *holder.parameters()) if x.requires_grad]
    outcome = with_gradients(module.eval()(input, *arguments, **keywords), *leaves)
    module.train(found["training"])
    return {**found, "state_dict": dict(module.state_dict()), "outcome": outcome}


def modules():
    """Each name, with the module, its input, and the other arguments of a call."""
    hidden, target = values(0, 2, 5, 6).requires_grad_(), labels(1, 6, 2, 5)
    options = {"ignore_index": 2, "label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 2.0}
    options.update(z_loss=0.01, weight=values(2, 6) + 1.5, backend="portable")
    linear = {**options, "shift": 1, "memory_budget": 1 << 22}
    each_call = {"token_weight": values(3, 2, 5) + 1.5, "divisor": 7.0}
    logits = values(4, 2, 6, 5).requires_grad_()

    def head():
        return filled(nn.Linear(6, 6))

    def fused():
        return suregrad.fuse(nn.Sequential(nn.Tanh(), head()), head="1", strict=True)

    losses = {
        "defaults": suregrad.LinearCrossEntropyLoss(head()),
        "every option": suregrad.LinearCrossEntropyLoss(head(), **linear),
        "deep head": suregrad.LinearCrossEntropyLoss(nn.Sequential(head(), nn.Tanh()), **linear),
        "fused head": suregrad.LinearCrossEntropyLoss(fused()[1]),
    }
    for name, loss in losses.items():
        yield f"LinearCrossEntropyLoss, {name}", loss, hidden, [target], each_call
    yield "CrossEntropyLoss, defaults", suregrad.CrossEntropyLoss(), logits, [target], {}
    loss = suregrad.CrossEntropyLoss(reduction="none", **options)
    yield "CrossEntropyLoss, every option", loss, logits, [target], {}
    for name, inner in {
        "our module": suregrad.CrossEntropyLoss(reduction="sum", **options),
        "our function": functools.partial(suregrad.cross_entropy, reduction="sum"),
        "torch's function": functools.partial(F.cross_entropy, reduction="sum"),
    }.items():
        loss = suregrad.ChunkedLoss(head(), inner, num_chunks=3)
        yield f"ChunkedLoss, {name}", loss, hidden, [target], {"divisor": 7.0}
    state = values(5, 1, 5, 3), values(6, 1, 5, 3)
    yield "LSTM, defaults", filled(suregrad.LSTM(6, 3)), hidden, [state, [2, 1, 0, 2, 1]], {}
    layer = filled(suregrad.LSTM(6, 3, True, 0.5, 0.3, 0.2, True, backend="portable"))
    yield "LSTM, every option", layer, hidden, [], {}
    layer = filled(suregrad.LSTM(6, 3)).double().eval()
    layer.bias.requires_grad_(False)
    yield "LSTM, float64 and partly frozen", layer, hidden.detach().double(), [], {}
    yield "fused model", fused(), hidden, [], {}


def store_modules():
    calls = {name: call for name, *call in modules()}
    torch.save(calls, STORED / "modules.pt")
    torch.save(calls["LSTM, defaults"][0].state_dict(), STORED / "lstm_state_dict.pt")
    # A fused model is pickled unfused, so the results are those of what was loaded.
    calls = torch.load(STORED / "modules.pt", weights_only=False)
    return {name: use(*call) for name, call in calls.items()}


def store_reports(reports):
    for name in ("healthy", "non_finite", "wrong_result"):
        for finding in reports[name].findings:  # without the folders of the machine that ran it
            finding.source = [line.replace(str(HERE), "programs") for line in finding.source]
            finding.reproducer = finding.reproducer and "faults/reproduce.py"
        (STORED / f"{name}.json").write_text(reports[name].to_json() + "\n", "utf-8")
    errors = suregrad.PreflightError, suregrad.TrainingError
    others = suregrad.BackendError, suregrad.NoLabelsWarning, suregrad.TrainingWarning
    pickled = [kind(reports["wrong_result"]) for kind in errors]
    pickled += [kind("text") for kind in (*others, suregrad.LogitsMaterializedWarning)]
    (STORED / "errors.pickle").write_bytes(pickle.dumps(pickled))


def output_of_c(library):
    with tempfile.TemporaryDirectory() as folder:
        program, run_path = Path(folder, "calls"), f"-Wl,-rpath,{library.parent}"
        subprocess.run(["cc", HERE / "calls.c", library, run_path, "-o", program], check=True)
        return subprocess.check_output(program, text=True)


if __name__ == "__main__":
    runs = {name: runpy.run_path(str(HERE / f"{name}.py")) for name in PROGRAMS}
    results = {name: run["results"] for name, run in runs.items()}
    torch.save({**results, "modules": store_modules()}, STORED / "results.pt")
    store_reports(runs["doctor"]["reports"])
    library = Path(suregrad.__file__).with_name("lib") / "libsuregrad.so"
    (STORED / "calls.txt").write_text(output_of_c(library))
