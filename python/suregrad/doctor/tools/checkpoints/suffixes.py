"""What a file's name says about it, and why a file cannot be read as weights."""

from pathlib import PurePath

from suregrad.doctor.tools.checkpoints import formats

# In the order of preference, where a folder has the same weights in several formats.
_WEIGHTS = ".safetensors", ".distcp", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".sft"
_UNFINISHED = ".incomplete", ".part", ".partial", ".tmp", ".crdownload"
_COMPRESSED = ".gz", ".bz2", ".xz", ".zst"
_FOREIGN = {
    "GGUF": ".gguf .ggml",
    "HDF5": ".h5 .hdf5",
    "Keras": ".keras",
    "ONNX": ".onnx .onnx_data .ort",
    "msgpack": ".msgpack",
    "NumPy": ".npy .npz",
    "TensorFlow": ".pb .tflite .data-00000-of-00001",
    "Core ML": ".mlmodel",
    "torch.export": ".pt2 .pte",
    "TensorRT": ".engine",
    "Paddle": ".pdparams",
    "rust-bert": ".ot",
}
_FORMAT_OF_SUFFIX = {suffix: name for name, each in _FOREIGN.items() for suffix in each.split()}
_FORMAT_OF_MAGIC = {b"GGUF": "GGUF", b"\x89HDF": "HDF5", b"\x93NUMPY": "NumPy"}
_PACKED = b"\x1f\x8b\x08", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!"
_PLAIN = {
    "text": ".json .jsonl .yaml .yml .toml .txt .md .csv .tsv .html .jinja .tiktoken",
    "code": ".py .pyc .ipynb .sh .so .whl",
    "logs": ".log .lock .metadata .wandb .db .sqlite",
    "data": ".arrow .parquet .spm .pdf .docx .xlsx .pptx",
    "media": ".png .jpg .jpeg .gif .webp .svg .mp4 .webm .wav .mp3 .flac",
}
_NO_WEIGHTS = {suffix for each in _PLAIN.values() for suffix in each.split()}


def _suffix(name: str) -> str:
    """The one that says what is inside: .pt for model.pt.gz."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in _COMPRESSED + _UNFINISHED else path.suffix


def rank(name: str) -> int:
    suffix = name[name.rfind(".") :].lower()
    return _WEIGHTS.index(suffix) if suffix in _WEIGHTS else len(_WEIGHTS)


def holds_weights(name: str) -> bool:
    archive = _suffix(name) in (".tar", ".tgz", ".zip", ".nemo")
    return (
        archive or _suffix(name) in (*_WEIGHTS, *_FORMAT_OF_SUFFIX) or name.endswith(".incomplete")
    )


def holds_no_weights(name: str) -> bool:
    tokenizer = name.endswith(".model") and any(x in name for x in ("token", "piece", "spm"))
    return tokenizer or _suffix(name) in _NO_WEIGHTS or ".tfevents." in name or name == ".DS_Store"


def foreign_format(name: str, head: bytes, kind: str | None) -> str | None:
    """Says so if the file has weights in another format. `kind` is from `formats.format_of`."""
    found = next((x for magic, x in _FORMAT_OF_MAGIC.items() if head.startswith(magic)), None)
    if kind is None or (kind == formats.ARCHIVE and b"data.pkl" not in head):
        found = found or _FORMAT_OF_SUFFIX.get(_suffix(name))
    return found and f"is in the {found} format, which inspect does not read"


def is_lfs_pointer(head: bytes) -> bool:
    return b"version https://git-lfs" in head[:100].replace(b"\0", b"")  # also in UTF-16


def unknown_format(head: bytes) -> str:
    """The likeliest cause, from the first bytes of a file that should have been weights."""
    if not head:
        return "is empty"
    if is_lfs_pointer(head):
        return "is a Git LFS pointer, not the weights. Run git lfs pull"
    if not any(head):
        return "starts with nothing but zero bytes, as when a download or a save is cut short"
    if head.startswith(_PACKED) or head[257:262] == b"ustar":
        return "is a compressed file or an archive. Unpack it"
    neither = "is neither a safetensors file nor a torch.save file"
    if formats.is_text(head) and len(head) > 8:
        return f"{neither}, but text that starts with {head[:40].decode(errors='replace')!r}"
    return f"{neither}, or its start is truncated or damaged"
