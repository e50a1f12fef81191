"""Damaged and crafted files get a message: no traceback, hang or huge allocation."""

import contextlib
import io
import json
import os
import pickle
import pickletools
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from saved_files import SAVERS, errors, unread
from suregrad.doctor.tools.checkpoints import pickle_length, pickles, spans
from suregrad.doctor.tools.checkpoints.spans import CheckpointError
from suregrad.doctor.tools.inspection import inspect


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    """Changes the records of a torch.save file, and gives them right checksums."""
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(records)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(f"archive/{name}", data)


class Claims:
    """Is saved as a tensor with any layout, over a storage of 4,096 elements."""

    def __init__(self, *layout):
        self.layout = layout

    def __reduce__(self):
        function, (storage, *_) = torch.ones(4096).__reduce_ex__(2)
        return function, (storage, *self.layout, False, {})


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ((1, (4096,), (1,)), "past the end"),
        ((0, (2, 2), (1 << 62, 1)), "past the end"),
        ((-1, (2,), (1,)), "negative"),
        ((8, (2,), (-1,)), "negative"),
        ((0, (2.0,), (1,)), "no integer"),
        ((0, (2, 2), (1,)), "differ in length"),
        ((0, (1,) * 100, (1,) * 100), "30 dimensions"),
        ((0, (100,) * 20, (1,) * 20), "overlap"),
    ],
)
def test_a_layout_that_does_not_fit_its_storage(tmp_path, layout, cause):
    torch.save({"good": torch.ones(2), "bad": Claims(*layout)}, tmp_path / "x")
    assert cause in unread(tmp_path / "x")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda records: records.pop("data/1"), "b is damaged: its data is missing"),
        (lambda records: records.update({"data/1": b"1234"}), "past the end"),
        (lambda records: records.update({"data/2": b"1234"}), "belongs to no tensor"),
        (lambda records: records.update({"byteorder": b"big"}), "big-endian"),
        (lambda records: records.pop("data.pkl"), "torch.save did not write"),
    ],
)
def test_an_archive_with_the_wrong_records(tmp_path, change, cause):
    torch.save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "x")
    rewrite(tmp_path / "x", lambda records: None)
    assert errors(tmp_path / "x") == {}
    rewrite(tmp_path / "x", change)
    assert cause in unread(tmp_path / "x")


def test_a_compressed_archive(tmp_path):
    torch.save(torch.ones(2), tmp_path / "x")
    rewrite(tmp_path / "x", lambda records: None, zipfile.ZIP_DEFLATED)
    assert "compressed" in unread(tmp_path / "x")


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    torch.save({"w": torch.tensor([1.5, 2.5])}, path := tmp_path / "x")
    path.write_bytes(path.read_bytes().replace(struct.pack("f", 2.5), struct.pack("f", 3.5)))
    assert "w is damaged: its data does not match the checksum" in unread(path)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shape": [1 << 40, 1 << 40]}, "does not fit"),
        ({"shape": [-2]}, "negative"),
        ({"dtype": "F6_E2M3"}, "dtype F6_E2M3"),
        ({"data_offsets": [0, 1 << 60]}, "truncated"),
        ({"data_offsets": [4, 12]}, "leave a gap"),
        ({"data_offsets": None}, "damaged"),
    ],
)
def test_a_bad_safetensors_header(tmp_path, entry, cause):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **entry}})
    (tmp_path / "x").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(8))
    assert cause in unread(tmp_path / "x")


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"Nr\xff\xff\xff\x7f", "holds no tensor"),  # the memo's index is 2^31
        (b"\x8e" + struct.pack("<Q", 1 << 40), "truncated"),  # a terabyte of bytes
        (b"})" + b"\x85" * 5000 + b"Ns", "holds no tensor"),  # a deeply nested key
        (b"})" + b"2\x86" * 200 + b"Ns", "holds no tensor"),  # a key with 2^200 leaves
        (b"\x82\x01)R", "holds no tensor"),  # a class from the registry of extensions
        (b"\x97", "data outside it"),
        (
            b"ctorch._utils\n_rebuild_parameter_with_state\nq\0Nq\1" + b"h\0(h\1NNh\1tRq\1" * 200,
            "over and over",
        ),
    ],
    ids=["memo", "size", "depth", "fan-out", "extension", "buffer", "tensors"],
)
def test_a_pickle_that_would_exhaust_the_unpickler(tmp_path, body, cause):
    (tmp_path / "x").write_bytes(b"\x80\4" + body + b".")
    with little_memory():
        assert cause in unread(tmp_path / "x")


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    for start in b"\x80\4", struct.pack("<Q", spans.MOST_BYTES + 1) + b"{":
        (tmp_path / "x").write_bytes(start)
        os.truncate(tmp_path / "x", spans.MOST_BYTES + 100)
        with little_memory():
            assert "more than 256 MiB, which is the limit" in unread(tmp_path / "x")
    monkeypatch.setattr(pickles, "MOST_STEPS", 100)
    torch.save(list(range(100)), tmp_path / "x")
    assert "more than 100 instructions, which is the limit" in unread(tmp_path / "x")


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("block", [400, 1 << 20])
def test_too_many_instructions_are_refused_before_any_is_followed(protocol, block, monkeypatch):
    values = [(n, n / 3, -(7**n), "é" * n, {n: np.dtype}, bytes(n), {n}) for n in range(50)]
    data = pickle.dumps([*values, "the end of the list"], protocol)
    steps = len(list(pickletools.genops(data)))
    monkeypatch.setattr(pickle_length, "BLOCK", block)
    assert pickles.Pickle(io.BytesIO(data + data), steps).steps == steps
    monkeypatch.delattr(pickles.Pickle, "_follow")
    with pytest.raises(CheckpointError, match="which is the limit"):
        pickles.Pickle(io.BytesIO(data), steps - 9)


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab\né"),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple),
    max_leaves=8,
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(PLAIN, st.integers(0, 5))
def test_plain_values_are_read_as_python_reads_them(value, protocol):
    assert pickles.Pickle(io.BytesIO(pickle.dumps([value, value], protocol))).value == [value] * 2


@pytest.fixture(scope="module", params=list(SAVERS))
def sample(request, tmp_path_factory):
    """The path to inspect, and the files under it with their contents."""
    path = tmp_path_factory.mktemp("sample") / "saved"
    saved = {"w": torch.ones(2, 3), "half": torch.ones(4).bfloat16(), "count": torch.arange(2)}
    if request.param not in ("safetensors", "distributed"):
        saved["more"] = [torch.nn.Parameter(torch.ones(2, 2).T), np.ones((2, 2)), {1: b"x"}]
        saved["sparse"] = torch.ones(2).to_sparse()
    SAVERS[request.param](saved, path)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return path, {file: file.read_bytes() for file in files}


def mutated(data, edits):
    for place, removed, inserted in edits:
        at = place % (len(data) + 1)
        data = data[:at] + inserted + data[at + (len(inserted) if removed is None else removed) :]
    return data


PATCHES = st.binary(max_size=3) | st.sampled_from(
    [b"\xff" * 4, b"\xff" * 7 + b"\x7f", b"N", b"h\1"]
)
EDITS = st.lists(
    st.tuples(st.integers(0, 1 << 13), st.none() | st.integers(0, 4), PATCHES),
    min_size=1,
    max_size=3,
)


def fuzz(sample, examples):
    path, files = sample

    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(st.sampled_from(list(files)), EDITS, st.booleans())
    def run(file, edits, inside):
        def change(records):
            records["data.pkl"] = mutated(records["data.pkl"], edits)

        for each, data in files.items():
            each.write_bytes(data)
        if inside and file == path and files[file].startswith(b"PK"):
            rewrite(file, change)  # or the checksum would stop the damage before the reader
        else:
            file.write_bytes(mutated(files[file], edits))
        with little_memory(), contextlib.suppress(CheckpointError):
            report = inspect(path, path)
            assert json.loads(report.to_json())["ok"] <= ("no error" in str(report))

    run()


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_random_damage(sample):
    fuzz(sample, 12)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:invalid escape")
def test_much_random_damage(sample):
    fuzz(sample, 500)


@pytest.mark.sweep
def test_no_truncated_file_is_ok(sample):
    path, files = sample
    for file, data in files.items():
        for each, whole in files.items():
            each.write_bytes(whole)
        for size in range(len(data)):
            file.write_bytes(data[:size])
            assert unread(path)
