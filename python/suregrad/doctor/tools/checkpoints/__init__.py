"""Reads saved tensors a piece at a time, and runs none of a file's code.

Each file imports only from those below it:

    pairing.py      which tensor of one checkpoint is which of another
    folders.py      which files a path stands for, and which are missing
    suffixes.py     what a file's name says about it
    distributed.py  the folders of `torch.distributed.checkpoint`
    formats.py      safetensors, `torch.save` and pickle files
    objects.py      finds the tensors in what was pickled
    pickles.py      follows a pickle's instructions without calling anything
    tensors.py      where a tensor's elements lie, and their values
    spans.py        ranges of bytes that cannot be read past their end

`torch.load` is not used. It refuses a file with any object of an unknown class, and before torch
2.10 a crafted file can run code even under `weights_only` (CVE-2026-24747).
"""
