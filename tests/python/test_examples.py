"""The examples, and the demo's data file as people save it."""

import json
import math
import os
import re
import sys

import pytest
import torch
import transformers

import dpo
import faulty_backend
import post_train
import post_training
import silent_failures
import suregrad
from finetune import __main__ as demo
from finetune import compare, models
from finetune.batches import collate, tokenize
from finetune.records import DataError, Record, read_records
from fusing import kernel_calls
from support import needs_python_devices, run_python

LINES = [
    json.dumps({"input_text": "café\u2028[bold]", "output_json": {"a": "é"}}, ensure_ascii=False),
    json.dumps({"input_text": "two", "output_json": '{"b": 2}', "other": 1}),
]
RECORDS = [Record("café\u2028[bold]", '{"a": "é"}'), Record("two", '{"b": 2}')]
BYTES = models.Tokenizer(lambda text: list(text.encode()), lambda text: list(text.encode()), 256)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param("\n".join(LINES).encode(), id="no final newline"),
        pytest.param("\r\n".join([*LINES, ""]).encode("utf-8-sig"), id="BOM and CRLF"),
        pytest.param("\r".join(LINES).encode(), id="CR"),
        pytest.param("\n \n\n".join(["", *LINES, ""]).encode(), id="blank lines"),
        pytest.param("\r\n".join(LINES).encode("utf-16"), id="UTF-16"),
        pytest.param(
            b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES), id="joined files"
        ),
    ],
)
def test_a_data_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "data.jsonl").write_bytes(data)
    assert read_records(tmp_path / "data.jsonl") == RECORDS


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"input_text": "a", ', "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b'{\n  "input_text": "a",\n  "output_json": 1\n}', "spread over several lines"),
        (b'{"input_text": "a"}', 'no "output_json"'),
        (b'{"input_text": 3, "output_json": 1}', "not a string"),
        (b'{"input_text": "a", "output_json": " "}', "is empty"),
        (b'{"input_text": "a", "input_text": "b", "output_json": 1}', "stands twice"),
        (b'{"input_text": "\\ud83d", "output_json": 1}', "surrogate"),
        (b'{"input_text": "caf\xe9", "output_json": 1}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_number(tmp_path, line, words):
    (tmp_path / "data.jsonl").write_bytes(LINES[0].encode() + b"\r\n\r\n" + line)
    with pytest.raises(DataError, match=f"line 3: .*{words}"):
        read_records(tmp_path / "data.jsonl")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_reads_like_its_lines(tmp_path, indent):
    text = json.dumps([json.loads(line) for line in LINES], indent=indent)
    (tmp_path / "data.json").write_text(text, encoding="utf-8-sig")
    assert read_records(tmp_path / "data.json") == RECORDS


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"[{LINES[1]}, {{}}]", 'record 2: no "input_text"'),
        (f"[\n{LINES[1]}\n{LINES[1]}]", "line 3"),
        ("[]", "has no records"),
    ],
)
def test_the_fault_in_a_json_array_is_located(tmp_path, text, words):
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(DataError, match=words):
        read_records(tmp_path / "data.json")


@pytest.mark.parametrize(
    ("name", "words"), [("empty", "has no records"), ("absent", "cannot be read")]
)
def test_a_file_without_data_is_status_2(tmp_path, capsys, name, words):
    (tmp_path / "empty").write_text("\n")
    assert demo.main(["--data", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err


def test_only_answers_count_and_their_first_tokens_weigh_more():
    batch = collate(
        [tokenize(Record("ab", "wxyz"), BYTES, 99), tokenize(Record("long one", "z"), BYTES, 5)]
    )
    assert batch.labels.tolist() == [
        [-100] * 3 + [*b"wxyz", 256],
        [-100] * 3 + [*b"z", 256] + [-100] * 3,
    ]
    assert batch.weights[0, 3:].tolist() == [15, 5, 5, 1, 1]
    assert batch.input_ids[1, :3].tolist() == [*b"ne\n"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 4.0}),
    ],
)
def test_the_demos_loss_follows_the_models_own_logits(kind, options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    sizes.update(vocab_size=300, num_attention_heads=4, num_key_value_heads=4)
    config = transformers.AutoConfig.for_model(kind, **sizes, **options)
    model = models._with_lora(transformers.AutoModelForCausalLM.from_config(config)).train()
    batch = collate([tokenize(record, BYTES, 99) for record in RECORDS])
    found = compare.agreement(suregrad.fuse(model, strict=True, layers=kind == "gpt2"), batch)
    assert found.loss == pytest.approx(found.manual_loss, rel=1e-5)
    assert found.gradient_error < 1e-4
    assert found.gradient_norm > 0


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*arguments, **keywords):
        raise ConnectionError

    monkeypatch.setattr(models.huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(models, "DEFAULT_MODELS", ("nobody/not-in-the-cache",))


@pytest.mark.sweep
def test_without_a_network_the_demo_says_so_and_trains_a_random_model(no_network, capsys):
    assert demo.main(["--steps", "6", "--batch-size", "2", "--max-length", "48"]) == 0
    printed = capsys.readouterr().out
    for words in (
        "no network",
        "suregrad found no error",
        "randomly initialised",
        "log_softmax + gather",
        "loss alone, time",
        "whole step, time",
    ):
        assert words in printed
    first, last = re.search(r"went from (\S+) to (\S+)\.", printed).groups()
    assert float(last) < 0.9 * float(first)
    curves = re.findall(r"loss +(\S+) .* stock .* loss +(\S+)", printed)
    assert len(curves) == demo.STOCK_STEPS
    assert all(abs(float(fused) - float(stock)) <= 2e-4 for fused, stock in curves)


ON_IMITATED_DEVICE = """
import sys, imitated_device, torch, transformers
from finetune import __main__ as demo, models
torch.manual_seed(0)
sizes = dict(vocab_size=300, hidden_size=128, intermediate_size=32, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
encode = lambda text: list(text.encode())
models.load = lambda name, say: ("a tiny Llama", model, models.Tokenizer(encode, encode, 256))
sys.exit(demo.main("--device imitation --steps 3 --batch-size 1 --max-length 16".split()))
"""


@pytest.mark.sweep
@needs_python_devices
def test_the_demo_learns_on_a_device_where_stock_pytorch_does_not():
    """The imitated device has no float64, no synchronize, and a faulty nll_loss_backward."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = run_python("-c", ON_IMITATED_DEVICE, env=environment).stdout
    assert "fused on imitation:0" in printed
    first, last = re.search(r"went from (\S+) to (\S+)\.", printed).groups()
    assert float(last) < 0.95 * float(first)
    assert "suregrad selftest --device imitation:0" in printed
    assert re.search(r"whole step, time +[\d.]+ ms", printed)
    assert re.search(r"whole step, added memory +not measured", printed)


@pytest.mark.parametrize("device", ["cuda:99", "meta", "no such thing"])
def test_a_device_that_is_absent_is_status_2(device, capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--device", device])
    assert f"--device {device} cannot be used" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "--model m --data d --steps 3 --batch-size 5 --max-length 7 --learning-rate 0.5",
        "--mo m --d d --s 3 --b 5 --ma 7 --l 0.5",
    ],
)
def test_the_demos_released_flags_and_their_shortest_forms(line):
    options = demo.parse_options(line.split())
    assert (options.model, options.data.name, options.steps) == ("m", "d", 3)
    assert (options.batch_size, options.max_length, options.learning_rate) == (5, 7, 0.5)


@pytest.mark.sweep
def test_the_script_on_a_faulty_backend_learns_under_run_cure(tmp_path, monkeypatch):
    def losses(*launcher, healthy=False):
        script = faulty_backend.__file__, "--steps", "5", *["--healthy"] * healthy
        printed = run_python(*launcher, *script).stdout
        assert ('detour("aten.nll_loss_backward.default"' in printed) == bool(launcher)
        return [float(x) for x in re.findall(r"step \d: loss (\S+)", printed)]

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # with no model in the cache, it makes a small one
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    healthy = losses(healthy=True)
    assert losses("-m", "suregrad", "run", "--cure") == pytest.approx(healthy, rel=1e-4)
    assert healthy[-1] < 0.9 * healthy[0]


def test_a_named_model_is_never_replaced(no_network, capsys):
    assert demo.main(["--model", "nobody/my-model"]) == 2
    assert "nobody/my-model cannot be loaded: there is no network" in capsys.readouterr().err


def test_dpo_learns_the_preferences():
    losses = dpo.main(steps=8)
    assert losses[0] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-4)
    assert losses[-1] < 0.5 * losses[0]


def test_the_three_silent_failures_are_caught():
    printed = run_python(silent_failures.__file__).stdout
    kinds = re.findall(r"^error: (\w+)", printed, re.MULTILINE)
    assert kinds == ["wrong_result", "wrong_result", "compile_mismatch"]
    for words in (
        "operation   aten.nll_loss_backward.default",
        "parameters  0.kernel and 0.recurrent_kernel",
        "no compile cures it",
        "float32 does not cure it",
    ):
        assert words in printed


@pytest.mark.skipif(post_training.IS_OLD, reason="the example needs a newer TRL")
@pytest.mark.parametrize("method", ["dpo", "grpo", "distill"])
def test_the_post_training_example_runs_on_our_kernels(method, tmp_path):
    tokenizer = post_training.tokenizer()
    tokenizer.chat_template = "{% for x in messages %}{{ x.content }} w5 {% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    model = post_training.save_model(tmp_path)
    teacher = post_training.save_model(tmp_path / "teacher", seed=1)
    with kernel_calls() as calls:
        logs = post_train.main([method, "--model", model, "--teacher", teacher, "--steps", "2"])
    assert calls
    assert math.isfinite(logs[-1]["train_loss"])
