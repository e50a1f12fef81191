"""What the tests of `suregrad inspect` share: ways to save, and ways to read the result."""

import pickle
import warnings

import torch
from safetensors.torch import save_file

from suregrad.doctor.tools.checkpoints.folders import Checkpoint
from suregrad.doctor.tools.inspection import inspect


def save_distributed(state, folder, **options):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False, **options))


# These take any object.
PICKLERS = {
    "protocol 2": torch.save,
    "protocol 4": lambda value, path: torch.save(value, path, pickle_protocol=4),
    "protocol 5": lambda value, path: torch.save(value, path, pickle_protocol=5),
    "torch 1.5": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle": lambda value, path: path.write_bytes(pickle.dumps(value)),
}
SAVERS = {**PICKLERS, "safetensors": save_file, "distributed": save_distributed}


def spoiled(*shape, value=torch.nan):
    tensor = torch.randn(shape)
    tensor.view(-1)[-1] = value
    return tensor


def errors(path, against=None):
    """The names in each kind of error, of a checkpoint that must be readable in full."""
    report = inspect(path, against)
    assert report.complete, report.unchecked
    assert report.ok == (not report.errors)
    return {each.kind: each.parameters for each in report.errors}


def unread(path, against=None):
    """Why a checkpoint cannot be read in full."""
    try:
        report = inspect(path, against)
    except ValueError as error:
        return str(error)
    assert not report.ok
    assert not report.complete
    assert "no error" not in str(report)
    return " ".join(report.unchecked)


def values(path):
    """Every floating-point tensor as the readers see it, put together from its pieces."""
    found = {}
    for part in Checkpoint(path).parts():
        for saved in part.tensors:
            assert not saved.problem
            if saved.has_floats:
                whole = torch.full(saved.form, 12345.0, dtype=torch.float64)
                for chunk in saved.chunks:
                    for box in chunk.pieces():
                        whole[tuple(slice(x.start, x.stop) for x in box)] = chunk.read(box)
                found[saved.name] = whole.squeeze(-1)
    return found
