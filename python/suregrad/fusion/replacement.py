"""Fuses a module that takes a fused head's place, as after a resize or under PEFT."""

import gc

from torch import nn

from suregrad._core import torch_private
from suregrad.fusion import head_layers, heads, record
from suregrad.fusion.body.install import fuse_body
from suregrad.fusion.body.record import layer_of
from suregrad.fusion.record import Fusion


def note_places(fusion: Fusion, root: nn.Module, head: nn.Module) -> None:
    """Remembers where under `root` the head is, and the fused layers inside it."""
    for parent in root.modules():
        for name, child in torch_private.children(parent).items():
            if child is head or (child is not None and record.fusion_of(child) is fusion):
                fusion.places.setdefault(parent, set()).add(name)


def _belongs_elsewhere(new: nn.Module, own: set[nn.Module]) -> bool:
    """Whether a module outside `own` holds it. Modules do not know their parents."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return any(
        child is new
        for each in modules
        if each not in own
        for child in torch_private.children(each).values()
    )


def on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """torch calls this before any module is made a child of another."""
    fusion = next((x for x in record.fusions() if name in x.places.get(parent, ())), None)
    old = torch_private.child(parent, name)
    if old is not None and new is not None and layer_of(old) and old in new.modules():
        fuse_body(new)  # an adapter has been put around a fused layer
    if fusion is None or new is None or new is old:
        return
    before, model = set() if old is None else set(old.modules()), fusion.model
    own = {parent, *before, *(() if model is None else model.modules())}
    found = heads.layers_of(new)
    if not found:
        fusion.obstacle = f"its head was replaced, and {heads.refusal(new) or 'has no layer'}"
    elif record.fusion_of(new) is not fusion and _belongs_elsewhere(new, own):
        fusion.obstacle = "its head was replaced by a module of another model. Call fuse() again"
    else:
        fusion.obstacle = None
        for layer in before - set(new.modules()):
            head_layers.unfuse_layer(layer)
        for layer in found:
            head_layers.fuse_layer(layer, fusion)
        note_places(fusion, new, new)
        return
    record.headless[parent] = fusion
