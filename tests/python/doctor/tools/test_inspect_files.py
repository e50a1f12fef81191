"""`inspect` reads the values that were saved, whatever is beside them, and judges them."""

import argparse
import collections
import dataclasses
import enum
import io
import pathlib
import pickle
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from saved_files import PICKLERS, SAVERS, errors, spoiled, unread, values
from suregrad.doctor.tools.checkpoints import tensors
from suregrad.doctor.tools.inspection import inspect

NAN, INF = torch.nan, torch.inf


def assert_same(found, expected):
    expected = {
        name: (torch.view_as_real(x) if x.is_complex() else x).detach().double()
        for name, x in expected.items()
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", SAVERS)
def test_values_in_each_format(tmp_path, form):
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    saved = {str(dtype): spoiled(3, 5).to(dtype) for dtype in dtypes}
    saved["scalar"] = torch.tensor(2.5)
    SAVERS[form]({**saved, "empty": torch.ones(0, 3), "count": torch.arange(3)}, tmp_path / "x")
    assert_same(values(tmp_path / "x"), saved)


@pytest.mark.parametrize(("piece", "gap"), [(1 << 20, 1 << 12), (16, 0), (7, 3)])
def test_views_of_one_storage(tmp_path, monkeypatch, piece, gap):
    monkeypatch.setattr(tensors, "PIECE", piece)
    monkeypatch.setattr(tensors, "_GAP", gap)
    base = torch.randn(5, 6, 7)
    views = [base.permute(2, 0, 1), base[1:, ::2, 3:], base[:, 2, 4], base[3].unfold(1, 3, 1)]
    saved = {str(at): x for at, x in enumerate(views)}
    saved["complex"] = torch.randn(3, 4, dtype=torch.complex128).T
    torch.save(saved, tmp_path / "views")
    torch.save({name: x.contiguous() for name, x in saved.items()}, tmp_path / "plain")
    assert_same(values(tmp_path / "views"), saved)
    for ours, theirs in ("views", "plain"), ("plain", "views"):
        assert errors(tmp_path / ours, tmp_path / theirs) == {
            "update_lost": ["0", "1", "3", "complex"]
        }


def test_an_expanded_tensor_is_read_once(tmp_path):
    torch.save({"w": spoiled(3, 1, 1).expand(3, 1 << 25, 1 << 25)}, tmp_path / "x")
    assert errors(tmp_path / "x") == {"non_finite": ["w"]}


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_every_float8(tmp_path, save, name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    saved = {"w": torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).view(16, 16)}
    save(saved, tmp_path / "x")
    assert_same(values(tmp_path / "x"), {"w": saved["w"].float()})
    assert errors(tmp_path / "x") == {"non_finite": ["w"]}


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_float4(tmp_path):
    bits = {"w": [[0x21, 0xF7], [0x93, 0x05]], "zeros": [[0x80, 0x08], [0x88, 0x00]]}
    saved = {
        name: torch.tensor(x, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        for name, x in bits.items()
    }
    torch.save(saved, tmp_path / "a")
    save_file(saved, tmp_path / "b")
    for path in tmp_path.iterdir():
        assert values(path)["w"].flatten().tolist() == [0.5, 1, 6, -6, 1.5, -0.5, 3, 0]
    assert errors(tmp_path / "a", tmp_path / "b") == {
        "zero_gradient": ["zeros"],
        "update_lost": ["w"],
    }


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors(tmp_path):
    weight, scales = torch.randn(3, 4), torch.tensor([0.5, 0.25, 0.125, 1.0])
    saved = {
        "whole": torch.quantize_per_tensor(weight, 0.25, 100, torch.quint8),
        "channels": torch.quantize_per_channel(weight, scales, torch.arange(4), 1, torch.qint8),
        "zeros": torch.quantize_per_tensor(0 * weight, 0.25, 100, torch.quint8),
    }
    torch.save(saved, tmp_path / "x")
    assert_same(values(tmp_path / "x"), {name: x.dequantize() for name, x in saved.items()})
    assert errors(tmp_path / "x") == {"zero_gradient": ["zeros"]}


@pytest.mark.filterwarnings("ignore")
def test_sparse_nested_and_complex_tensors(tmp_path):
    def kinds(x):
        return {
            "coo": x.to_sparse(),
            "csr": x.to_sparse_csr(),
            "nested": torch.nested.nested_tensor([x[:1], x]),
            "complex": torch.complex(torch.ones_like(x), x),
            "complex32": torch.complex(torch.ones_like(x), x).to(torch.complex32),
        }

    torch.save(kinds(torch.randn(4, 4)), tmp_path / "good")
    torch.save(bad := kinds(spoiled(4, 4)), tmp_path / "bad")
    assert errors(tmp_path / "good") == {}
    assert errors(tmp_path / "bad") == {"non_finite": list(bad)}


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: torch.Tensor


class Subclass(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("form", PICKLERS)
def test_tensors_beside_and_inside_any_object(tmp_path, form):
    loop, inner = [spoiled(2)], io.BytesIO()
    loop.append(loop)
    torch.save({"w": spoiled(2)}, inner)
    tagged = torch.nn.Parameter(spoiled(2))
    tagged.main_grad = spoiled(2)
    harmless = [np.float64(0.5), np.arange(3), np.random.get_state(), Colour.RED, {1, 2}, b""]
    harmless += [pathlib.Path("out"), torch.device("cpu"), range(3), print, 1 << 200, bytearray(2)]
    saved = {
        "harmless": harmless,
        "args": argparse.Namespace(rate=0.1, prior=spoiled(2)),
        "slotted": Slotted(spoiled(2)),
        "pair": Pair(1, spoiled(2)),
        "queue": collections.deque([spoiled(2)]),
        "default": collections.defaultdict(list, {(1, 2): spoiled(2)}),
        "subclass": spoiled(2).as_subclass(Subclass),
        "tagged": tagged,
        "loop": loop,
        "array": spoiled(2, 3).numpy().T,
        "extra_state": inner,
    }
    PICKLERS[form](saved, tmp_path / "x")
    names = "args.prior slotted.weight pair.1 queue.0 default.? subclass tagged tagged.main_grad"
    names += " loop.0 array extra_state.0.w"
    assert errors(tmp_path / "x") == {"non_finite": names.split()}
    assert_same({"": values(tmp_path / "x")["array"]}, {"": torch.from_numpy(saved["array"])})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", [*PICKLERS, "TorchScript"])
def test_a_whole_module_has_the_names_of_its_state_dict(tmp_path, form):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    if form == "TorchScript":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this torch cannot write TorchScript")
        torch.jit.trace(model.eval(), torch.ones(2, 2)).save(tmp_path / "x")
    else:
        PICKLERS[form](model, tmp_path / "x")
    expected = {name: x for name, x in model.state_dict().items() if x.is_floating_point()}
    assert_same(values(tmp_path / "x"), expected)


class Touches:
    """Loading its pickle would make a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("form", PICKLERS)
def test_no_code_of_a_file_is_run(tmp_path, form, monkeypatch):
    (tmp_path / "never_imported.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    PICKLERS[form]({"w": spoiled(2), "hook": Touches(tmp_path / "ran")}, tmp_path / "model.pt")
    (tmp_path / "other.pkl").write_bytes(b"\x80\x02cnever_imported\nthing\n)R.")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    monkeypatch.setattr(torch, "load", None)
    assert inspect(tmp_path).errors[0].parameters == ["w"]
    assert not (tmp_path / "ran").exists()
    assert "never_imported" not in sys.modules


def test_a_tensor_without_values_is_not_called_healthy(tmp_path):
    torch.save({"w": torch.ones(2, 2), "lazy": torch.ones(2, 2, device="meta")}, tmp_path / "x")
    assert "lazy was saved without values" in unread(tmp_path / "x")


CAUSAL = torch.full((6, 6), -INF).triu(1)


@pytest.mark.parametrize(
    ("name", "tensor", "healthy"),
    [
        ("attn.bias", CAUSAL[None, None], True),
        ("window", CAUSAL + CAUSAL.T.tril(-3), True),
        ("suppressed", torch.tensor([0, -INF, 0]), True),
        ("alibi", CAUSAL - torch.rand(2, 6, 6), True),
        ("attn.padding_mask", spoiled(6, 6, value=-INF), True),
        ("attn.mask", CAUSAL * 0, False),
        ("attn.bias", -CAUSAL, False),
        ("attn.bias", torch.full((6, 6), -INF), False),
        ("proj", spoiled(6, 6, value=-INF), False),
        ("proj.weight", CAUSAL, False),
        ("mask_decoder.proj.weight", spoiled(6, 6, value=INF), False),
        ("mask_token", spoiled(1, 6, value=INF), False),
    ],
)
def test_infinities_are_excused_only_in_a_mask(tmp_path, monkeypatch, name, tensor, healthy):
    monkeypatch.setattr(tensors, "PIECE", 5)
    torch.save({name: tensor}, tmp_path / "x")
    assert errors(tmp_path / "x") == ({} if healthy else {"non_finite": [name]})


def test_a_numpy_vector_of_metrics_may_hold_nan(tmp_path):
    torch.save({"w": torch.ones(2, 2), "iou": np.array([0.5, NAN])}, tmp_path / "a")
    torch.save({"bias": np.array([0.5, NAN])}, tmp_path / "b")
    assert errors(tmp_path / "a") == {}
    assert errors(tmp_path / "b") == {"non_finite": ["bias"]}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("module.{}.{}", "_orig_mod.{}.{}"),
        ("{}.{}", "{}._orig_mod.{}"),
        ("{}._checkpoint_wrapped_module.{}", "anything.at_all.module.{}.{}"),
        ("state_dict.model.{}.{}", "model_state.module.{}.{}"),
    ],
)
def test_prefixes_on_both_sides_and_inside_names(tmp_path, ours, theirs):
    same = torch.randn(2, 2)
    for file, pattern in ("a", ours), ("b", theirs):
        saved = {pattern.format(1, "weight"): same, pattern.format(2, "weight"): torch.randn(2, 2)}
        torch.save({**saved, "loss": torch.rand(())}, tmp_path / file)
    assert errors(tmp_path / "a", tmp_path / "b") == {"update_lost": [ours.format(1, "weight")]}
    assert errors(tmp_path / "b", tmp_path / "a") == {"update_lost": [theirs.format(1, "weight")]}


def test_a_shared_loss_is_no_comparison_of_the_weights(tmp_path):
    for name in "encoder", "decoder":
        torch.save({f"{name}.weight": torch.ones(2, 2), "loss": torch.rand(())}, tmp_path / name)
    assert "share no" in unread(tmp_path / "encoder", tmp_path / "decoder")


def test_another_dtype_is_compared_by_value(tmp_path):
    weight = torch.randn(3, 3).bfloat16()
    torch.save({"same": weight, "moved": weight + 1}, tmp_path / "a")
    save_file({"same": weight.float(), "moved": weight.float()}, tmp_path / "b")
    assert errors(tmp_path / "a", tmp_path / "b") == {"update_lost": ["same"]}


@pytest.mark.parametrize("form", ["protocol 2", "safetensors", "distributed"])
def test_the_work_is_linear_in_the_number_of_tensors(tmp_path, form):
    def calls(count):
        for name, prefix in ("a", ""), ("b", "some.prefix."):
            saved = {f"{prefix}layers.{at}.weight": torch.ones(2, 2) for at in range(count)}
            SAVERS[form](saved, tmp_path / f"{name}{count}")
        events = collections.Counter()
        sys.setprofile(lambda frame, event, argument: events.update([event]))
        try:
            report = inspect(tmp_path / f"a{count}", tmp_path / f"b{count}")
        finally:
            sys.setprofile(None)
        assert len(report.errors[0].parameters) == count
        return events.total()

    assert calls(30) < 11 * calls(3)


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["protocol 2", "safetensors", "distributed"])
def test_the_time_is_linear_in_the_number_of_tensors(tmp_path, form):
    def seconds(count):
        path = tmp_path / str(count)
        SAVERS[form]({f"layers.{at}.weight": torch.ones(64, 64) for at in range(count)}, path)
        start = time.process_time()
        assert len(errors(path, path)["update_lost"]) == count
        return time.process_time() - start

    assert seconds(5_000) < 30 * seconds(500)


def test_memory_is_bounded_for_any_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 1 << 15)
    weight = torch.rand(1 << 17, 1 << 4)  # 8 MiB
    torch.save({"w": weight}, tmp_path / "rows")
    torch.save({"w": weight.T.contiguous().T}, tmp_path / "columns")
    tracemalloc.start()
    try:
        assert errors(tmp_path / "rows", tmp_path / "columns") == {"update_lost": ["w"]}
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()
