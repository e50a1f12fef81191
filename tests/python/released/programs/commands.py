"""`suregrad info` and `inspect`, and every command's exit status when it cannot run."""

import json
import tempfile
from pathlib import Path

import torch
from fixed import keys, values
from shell import suregrad, verdict

status, printed = suregrad("info", "--json")
optional = "transformers", "accelerate", "peft", "trl", "triton", "torch-directml"
facts = {name: value for name, value in json.loads(printed).items() if name not in optional}
results = {"info": [status, facts["version"], keys(facts)]}
status, printed = suregrad("--version")
results["version"] = [status, printed.split()[0]]

with tempfile.TemporaryDirectory() as name:
    folder, good = Path(name), {"weight": values(0, 4, 3), "bias": values(1, 4)}
    FILES = {
        "good": good,
        "later": {name: 2 * value for name, value in good.items()},
        "stuck": {"module.weight": good["weight"], "module.bias": 2 * good["bias"]},
        "zero matrix": {**good, "weight": torch.zeros(4, 3)},
        "zero vector": {**good, "bias": torch.zeros(4)},
        "nan": {"model": {**good, "bias": good["bias"].log()}, "epoch": 3},
        "no tensor": {"epoch": 3},
    }
    for name, content in FILES.items():
        torch.save(content, folder / f"{name}.pt")
        results[name] = verdict("inspect", folder / f"{name}.pt")
        results[f"{name}, as text"] = suregrad("inspect", folder / f"{name}.pt")[0]
    for name in ("later", "stuck"):
        arguments = folder / f"{name}.pt", "--against", folder / "good.pt"
        results[f"{name}, against"] = verdict("inspect", *arguments)
    (folder / "text.pt").write_text("no checkpoint")
    results["cannot run"] = {
        "not a checkpoint": verdict("inspect", folder / "text.pt"),
        "no file": verdict("inspect", folder / "absent.pt"),
        "no script": verdict("run", folder / "absent.py"),
        "no steps": verdict("run", "--steps", 0, folder / "absent.py"),
        "no device": verdict("selftest", "--device", "nowhere", "--dtype", "float16"),
        "no workload": verdict("bench", "nothing"),
        "no command": verdict("nothing"),
    }
