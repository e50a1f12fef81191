"""`suregrad run` and `bench`, with every flag."""

import json
import tempfile
from pathlib import Path

from fixed import keys
from shell import suregrad, verdict

SCRIPT = """
import pathlib, sys, torch
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD((model[0] if "--cure" in sys.argv else model).parameters(), lr=0.1)
for step in range(5):
    optimizer.zero_grad()
    model(torch.randn(6, 3)).square().mean().backward()
    optimizer.step()
pathlib.Path(__file__).with_name("finished").touch()
"""
results = {}
with tempfile.TemporaryDirectory() as name:
    script, finished = Path(name, "train.py"), Path(name, "finished")
    script.write_text(SCRIPT)
    results["stopped"] = [verdict("run", script), finished.exists()]
    results["the script's own flag"] = [verdict("run", script, "--cure"), finished.exists()]
    flags = "--steps", 3, "--continue", "--save-to", name
    results["continued"] = [verdict("run", *flags, script), finished.exists()]

FLAGS = (
    "smol-bf16 --json --peers eager --repeats 1 --threads 1 --device cpu --backend native "
    "--memory-budget 4000000 --tokens 16 --hidden 8 --vocab 50 --dtype float32 --ignored 0.25 "
    "--frozen --reduction sum --softcap 30 --spread 1"
)
status, printed = suregrad("bench", *FLAGS.split())
document = json.loads(printed)
(result,) = document["results"]
rows = [row["name"] for row in result["rows"]]
for row in result["rows"]:
    row.pop("extra_bytes")  # null where the system does not count it
results["bench"] = [status, document["version"], result["workload"], rows, keys(document)]
