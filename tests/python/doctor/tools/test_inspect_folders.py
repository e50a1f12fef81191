"""`inspect` on folders, as trainers, the Hub's cache and distributed runs leave them."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from saved_files import errors, save_distributed, spoiled, unread
from setups import causal_lm, with_lora
from suregrad.doctor.tools.checkpoints import folders
from suregrad.doctor.tools.inspection import inspect


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            (save_file if name.endswith(".safetensors") else torch.save)({"w": content}, path)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("pytorch_model.bin", "pytorch_model.bin:w"),
        ("optimizer.pt", "optimizer.pt:w"),
        ("best.pth.tar", "best.pth.tar:w"),
        ("no_suffix", "no_suffix:w"),
        ("unet/diffusion_pytorch_model.fp16.safetensors", None),
        ("global_step8/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", None),
        (".hidden/a/b/last.ckpt", None),
    ],
)
def test_a_nan_in_any_file_is_found(tmp_path, name, label):
    write(tmp_path, {"model.safetensors": torch.ones(2, 2), name: spoiled(2, 2)})
    assert errors(tmp_path) == {"non_finite": [label or f"{name}:w"]}
    assert name in inspect(tmp_path).errors[0].message


def test_files_without_weights_are_no_fault(tmp_path):
    others = {"config.json": b"{}", "README": b"Weights.", "latest": b"global_step8", "done": b""}
    binary = "tokenizer.model", "runs/events.out.tfevents.1.host", "loss.png", ".git/objects/pack"
    write(tmp_path, {"model.pt": torch.ones(2, 2), **others, **dict.fromkeys(binary, b"\0\1\2")})
    report = inspect(tmp_path)
    assert (report.ok, report.unchecked) == (True, [])
    write(tmp_path, {"state.dat": b"\0\1\2"})
    report = inspect(tmp_path)
    assert report.ok
    assert "state.dat" in report.unchecked[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.gguf", b"GGUF\3\0\0\0", "is in the GGUF format"),
        ("ggml-model.bin", b"GGUF\3\0\0\0", "is in the GGUF format"),
        ("tf_model.h5", b"\x89HDF\r\n", "is in the HDF5 format"),
        ("onnx/model.onnx", b"\x08\x07", "is in the ONNX format"),
        ("flax_model.msgpack", b"\x81\xa5", "is in the msgpack format"),
        ("weights.npz", b"PK\3\4", "is in the NumPy format"),
        ("ema.pt", b"", "is empty"),
        ("ema.pt", bytes(600), "starts with nothing but zero bytes"),
        ("ema.pt", b"<html>Not found</html>", "is neither"),
        ("ema.pt.gz", b"\x1f\x8b\x08\0", "is a compressed file"),
        ("ema", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("blobs/0a1b.incomplete", b"\x50\0\0\0\0\0\0\0{", "is truncated"),
        ("weights.dat", b"\1" * (1 << 20), "is neither"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_was_not_read_is_named_with_the_cause(tmp_path, name, content, cause):
    write(tmp_path, {"model.safetensors": torch.ones(2, 2), name: content})
    assert f"{name} {cause}" in unread(tmp_path)
    assert f"{name} {cause}" in unread(tmp_path / name)


@pytest.mark.skipif(os.name == "nt", reason="needs links and pipes")
def test_links_as_in_the_cache_of_the_hub(tmp_path):
    root = tmp_path / "models--a--b"
    write(tmp_path, {"outside.pt": spoiled(2, 2)})
    write(root, {"blobs/0a1b": spoiled(2, 2), ".no_exist/abc/adapter_model.bin": b""})
    (snapshot := root / "snapshots" / "abc").mkdir(parents=True)
    (snapshot / "pytorch_model.bin").symlink_to("../../blobs/0a1b")
    for name, target in ("latest", snapshot), ("loop", root), ("up", tmp_path), ("self", "self"):
        (root / name).symlink_to(target)
    assert errors(snapshot) == {"non_finite": ["w"]}
    assert errors(root) == {"non_finite": ["snapshots/abc/pytorch_model.bin:w"]}
    (root / "blobs" / "0a1b").unlink()
    os.mkfifo(snapshot / "pipe.pt")
    assert "is a link to ../../blobs/0a1b, which does not exist" in unread(snapshot)
    assert "pipe.pt is not a regular file" in unread(snapshot)


def test_an_index_is_held_to_its_shards(tmp_path):
    def index(name, **weight_map):
        (tmp_path / name).write_text(json.dumps({"weight_map": weight_map}))

    write(tmp_path, {"a.safetensors": torch.ones(2, 2)})
    index("pytorch_model.bin.index.json", w="a.bin")
    assert errors(tmp_path) == {}
    index("model.safetensors.index.json", w="a.safetensors", v="a.safetensors")
    assert "lists v, which no shard gave" in unread(tmp_path)
    index("model.safetensors.index.json", v="b.safetensors")
    assert "b.safetensors, which is missing" in unread(tmp_path)
    write(tmp_path, {"a.safetensors": spoiled(2, 2)})
    assert inspect(tmp_path).errors[0].parameters == ["w"]


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MOST_FILES", 3)
    write(tmp_path, {f"{at}/{at}.txt": b"" for at in range(2)})
    assert "more than 3 files, which is the limit" in unread(tmp_path)


def test_each_subfolder_is_compared_with_its_namesake(tmp_path):
    first, second = torch.randn(2, 2), torch.randn(2, 2)
    one, two = "text_encoder/model.safetensors", "text_encoder_2/model.safetensors"
    write(tmp_path / "old", {one: first, "text_encoder_2/pytorch_model.bin": second})
    write(tmp_path / "new", {one: second, two: second})
    assert errors(tmp_path / "new", tmp_path / "old") == {"update_lost": [f"{two}:w"]}
    assert "share no" in unread(tmp_path / "new" / one, tmp_path / "new")
    write(tmp_path / "old", {"vae/model.safetensors": b""})
    assert "vae/model.safetensors is empty" in unread(tmp_path / "new", tmp_path / "old")


def test_the_output_folder_of_a_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    tokens = torch.randint(32, (8,))
    arguments = TrainingArguments(
        str(tmp_path), max_steps=2, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": tokens, "labels": tokens}]
    trainer = Trainer(with_lora(causal_lm()), arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()
    first, second = tmp_path / "checkpoint-1", tmp_path / "checkpoint-2"
    assert {"optimizer.pt", "training_args.bin", "rng_state.pth"} < set(os.listdir(first))
    assert errors(tmp_path) == errors(second, first) == errors(tmp_path, first) == {}
    assert "optimizer's state" in inspect(first).findings[0].message  # of LoRA's A
    assert len(errors(second, tmp_path)["update_lost"]) == 16
    state = torch.load(second / "optimizer.pt", weights_only=True)
    state["state"][3]["exp_avg_sq"][0, 0] = torch.inf
    torch.save(state, second / "optimizer.pt")
    assert errors(tmp_path) == {"non_finite": ["checkpoint-2/optimizer.pt:state.3.exp_avg_sq"]}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_the_checkpoints_of_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()
            self.used, self.unused = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

        def training_step(self, batch):
            return self.used(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model(tmp_path)
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    trainer = lightning.Trainer(default_root_dir=tmp_path / "out", max_epochs=1, accelerator="cpu")
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(3, 2)))
    assert errors(tmp_path) == {}
    [name] = errors(tmp_path / "out", tmp_path / "start.safetensors")["update_lost"]
    assert name.endswith(".ckpt:state_dict.unused.weight")


@pytest.fixture
def distributed(tmp_path):
    state = {"model": {"good": torch.randn(3, 4), "bad": spoiled(4, 3)}, "step": 3}
    save_distributed(state, tmp_path / "step-3", single_file_per_rank=True)
    return tmp_path / "step-3"


def test_a_distributed_checkpoint_or_one_of_its_files(distributed, tmp_path):
    for path in distributed, distributed / "__0_0.distcp", distributed / ".metadata":
        assert errors(path) == {"non_finite": ["model.bad"]}
    assert errors(tmp_path) == {"non_finite": ["step-3:model.bad"]}
    (distributed / ".metadata").unlink()
    assert len(errors(distributed / "__0_0.distcp")["non_finite"]) == 1
    assert "has no .metadata" in unread(distributed)
    assert inspect(distributed).verified == {"tensor": 2}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("__0_0.distcp", None, "__0_0.distcp does not exist"),
        ("__0_0.distcp", lambda data: data[:-5], "__0_0.distcp is truncated"),
        ("__0_0.distcp", lambda data: data + data, "from another save"),
        (".metadata", lambda data: data[:-5], ".metadata is truncated"),
    ],
)
def test_a_damaged_distributed_checkpoint(distributed, name, change, cause):
    if change:
        (distributed / name).write_bytes(change((distributed / name).read_bytes()))
    else:
        (distributed / name).unlink()
    assert cause in unread(distributed)


def test_a_distributed_checkpoint_in_the_safetensors_format(tmp_path):
    from torch.distributed.checkpoint import filesystem

    if not hasattr(filesystem, "SerializationFormat"):
        pytest.skip("this torch has no such format")
    state = {"a": torch.ones(2, 2), "b": spoiled(2, 2), "step": 1}
    save_distributed(
        state, tmp_path, serialization_format=filesystem.SerializationFormat.SAFETENSORS
    )
    assert errors(tmp_path) == {"non_finite": ["b"]}
