"""`suregrad inspect`, on checkpoints as people have them."""

import argparse
import json

import pytest
import torch
from safetensors.torch import save_file

from setups import causal_lm, with_lora
from suregrad.cli import main
from suregrad.doctor.tools.checkpoints import tensors

SAVERS = {"safetensors": save_file, "torch": torch.save}


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["inspect", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        if status == 2:
            return status, out + err
        found = json.loads(out)["findings"]
        return status, [(each["kind"], each["severity"], each["parameters"]) for each in found]

    return run


def test_an_adapter_that_never_learnt(tmp_path, inspect):
    with_lora(causal_lm()).save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        status, [(kind, severity, names)] = inspect(path)
        assert (status, kind, severity, len(names)) == (1, "zero_gradient", "error", 8)
        assert all("lora_B" in name for name in names)


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_each_trouble_in_each_format(tmp_path, inspect, form, dtype, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 16)
    before = {name: torch.randn(2, 7, 9).to(dtype) for name in ("moved", "same", "nan")}
    before.update(bias=torch.zeros(4), count=torch.zeros(3, 3, dtype=torch.int64))
    after = {name: x.clone() for name, x in before.items()}
    after["moved"][-1, -1, -1] += 1
    after["nan"][-1, -1, -1] = torch.nan
    SAVERS[form](before, tmp_path / "before")
    SAVERS[form](after, tmp_path / "after")
    zeros = "zero_gradient", "warning", ["bias"]
    assert inspect(tmp_path / "before") == (0, [zeros])
    assert inspect(tmp_path / "after", "--against", tmp_path / "before") == (
        1,
        [("non_finite", "error", ["nan"]), ("update_lost", "error", ["same"]), zeros],
    )


def test_a_nested_checkpoint_with_masks_and_bookkeeping(tmp_path, inspect):
    model = {"w": torch.randn(4, 4).T, "mask": torch.full((3, 3), -torch.inf).triu(1)}
    saved = {"model": model, "best": torch.tensor(torch.inf), "epoch": 3}
    torch.save({**saved, "state": [{0: torch.full((2,), torch.inf)}]}, tmp_path / "last.ckpt")
    assert inspect(tmp_path) == (
        1,
        [("non_finite", "error", ["state.0.0"]), ("non_finite", "warning", ["model.mask", "best"])],
    )


def test_a_sharded_folder(tmp_path, inspect):
    model = causal_lm()
    model.model.norm.weight.data[3] = torch.inf
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    index, shards = (
        tmp_path / "model.safetensors.index.json",
        sorted(tmp_path.glob("*.safetensors")),
    )
    index.write_text(index.read_text(), "utf-8-sig", newline="\r\n")
    (tmp_path / f"._{shards[0].name}").write_bytes(b"\0\5\26\7")
    expected = 1, [("non_finite", "error", ["model.norm.weight"])]
    assert inspect(tmp_path) == inspect(index) == expected
    with_inf = tmp_path / json.loads(index.read_bytes())["weight_map"]["model.norm.weight"]
    data = with_inf.read_bytes()
    with_inf.unlink()
    assert f"{with_inf.name}, which is missing" in inspect(tmp_path)[1]
    index.unlink()
    assert f"{len(shards) - 1} of {len(shards)} shards" in inspect(tmp_path)[1]
    with_inf.write_bytes(data)
    assert inspect(tmp_path) == expected
    next(each for each in shards if each != with_inf).unlink()
    assert inspect(tmp_path) == expected


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize("kept", [0.0, 0.01, 0.5, 0.999])
def test_a_truncated_file(tmp_path, inspect, form, kept):
    path = tmp_path / "weights"
    SAVERS[form]({"w": torch.randn(40, 40)}, path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    status, text = inspect(path)
    assert status == 2
    assert ("truncated" if kept else "is empty") in text


@pytest.mark.parametrize(
    ("write", "text"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "holds no weights"),
        (lambda path: path.write_text("<html>Not found</html>"), "is neither"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
        (lambda path: torch.save(1, path, _use_new_zipfile_serialization=False), "torch 1.5"),
        (lambda path: torch.save({"epoch": 1}, path), "holds no tensor"),
        (lambda path: torch.save(argparse.Namespace(), path), "argparse.Namespace"),
        (lambda path: torch.save(torch.arange(3), path), '"ok": false'),
    ],
)
def test_a_foreign_file(tmp_path, inspect, write, text):
    write(tmp_path / "model.bin")
    status, message = inspect(tmp_path / "model.bin")
    assert status == 2
    assert text in message


def test_checkpoints_of_different_models(tmp_path, inspect):
    save_file({"a": torch.randn(2, 2)}, tmp_path / "a")
    save_file({"a": torch.randn(2, 3)}, tmp_path / "b")
    assert "share no" in inspect(tmp_path / "a", "--against", tmp_path / "b")[1]


@pytest.mark.parametrize("prefix", ["module.", "model._orig_mod."])
def test_a_wrapped_checkpoint_is_compared_with_a_plain_one(tmp_path, inspect, prefix):
    plain = {name: torch.randn(2, 2) for name in ("weight", "head.weight")}
    wrapped = {f"{prefix}weight": plain["weight"] + 1, f"{prefix}head.weight": plain["head.weight"]}
    a, b = tmp_path / "a", tmp_path / "b"
    save_file(plain, a)
    save_file(wrapped, b)
    assert inspect(a, "--against", b) == (1, [("update_lost", "error", ["head.weight"])])
    assert inspect(b, "--against", a) == (1, [("update_lost", "error", [f"{prefix}head.weight"])])


def test_two_prefixes_that_fit_alike_are_not_guessed_between(tmp_path, inspect):
    torch.save({key: {"w": torch.randn(2, 2)} for key in ("model", "ema")}, tmp_path / "a")
    save_file({"w": torch.randn(2, 2)}, tmp_path / "b")
    status, message = inspect(tmp_path / "a", "--against", tmp_path / "b")
    assert status == 2
    assert "holds model.w and ema.w; the second holds w." in message


def test_names_are_printed_as_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    save_file({"[red]\x1b[2J\n:smile:é": torch.zeros(2, 2)}, tmp_path / "odd")
    (tmp_path / "[blue]\x1b[3J\u202e.pt").touch()
    assert main(["inspect", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert r"[red]\x1b[2J\n:smile:é" in printed
    assert r"[blue]\x1b[3J\u202e.pt" in printed


def test_an_index_that_is_nested_too_deeply(tmp_path, capsys):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text("[" * 100_000)
    assert main(["inspect", str(index)]) == 2
    assert "is not an index of shards" in " ".join(capsys.readouterr().err.split())


def test_an_unread_file_gives_status_2_unless_an_error_was_found(tmp_path, capsys):
    save_file({"w": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    (tmp_path / "ema.pt").touch()
    assert main(["inspect", str(tmp_path)]) == 2
    printed = " ".join(capsys.readouterr().out.split())
    assert "no error" not in printed
    assert "ema.pt is empty" in printed
    save_file({"w": torch.zeros(2, 2)}, tmp_path / "model.safetensors")
    assert main(["inspect", str(tmp_path)]) == 1
