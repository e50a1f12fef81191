"""`fuse` and `unfuse`."""

from typing import Any, TypeVar

from torch import nn

from suregrad import backends
from suregrad.backends import library
from suregrad.fusion import head_layers, heads, hooks, record, replacement, report
from suregrad.fusion.body import install as body
from suregrad.fusion.head_call import Settings
from suregrad.losses import checks
from suregrad.losses.heads import is_tied_linear

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model, *, head: Any = None, strict: bool = False, layers: bool = False, **options: Any
) -> Model:
    """Makes a model's head return deferred logits, so that its loss never builds them.

    Deferred logits are a tensor without storage that records what is done to it. Whatever treats
    each token by itself runs on the fused kernels, or a chunk of tokens at a time. An operation
    that needs all their values at once builds the real logits, with a `LogitsMaterializedWarning`.
    Either way the losses and gradients stay what they were. `fusion_report` tells which it was.

    Read the logits before the optimizer's step: they raise once the head's weight has changed.
    A deep copy of a fused model is fused. A saved or pickled one loads unfused.

    Args:
        model: The model, which is changed in place. Fusing it again replaces the options.
        head: The layer that makes the logits, or its name in the model. By default it is what
            ``get_output_embeddings()`` returns, as for any transformers model.
        strict: Raise a `RuntimeError`, rather than warn, where the logits have to be built, or an
            optimizer's step has gone round suregrad.
        layers: On a CPU, also run the linear layers, MLPs, norms, rotary embeddings and attention
            on suregrad's kernels, wherever a probe shows that they compute the same.
        **options: ``memory_budget`` and ``backend``, as for `linear_cross_entropy`.

    Returns:
        The same model.

    Raises:
        TypeError: An option is unknown, or the head's logits can never be deferred, as when it has
            no weight. The model is left as it was.
        ValueError: The head cannot be found in the model, or an option has a bad value.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    if unknown := options.keys() - {"memory_budget", "backend"}:
        raise TypeError(f"fuse has no option {min(unknown)!r}. It takes memory_budget and backend.")
    settings = Settings(bool(strict), **options)
    checks.memory_budget(settings.memory_budget)
    backends.check_name(settings.backend)
    if layers:
        library.require()
    if not (layers and head is None and heads.states_no_head(model)):
        _fuse_head(model, heads.find(model, head), settings)
    body.unfuse_body(model)
    if layers:
        body.fuse_body(model, report.head_modules(model))
    hooks.update()
    return model


def _fuse_head(model: nn.Module, head: Any, settings: Settings) -> None:
    is_tied = is_tied_linear(head)
    if not (found := [head.linear] if is_tied else heads.layers_of(head)):
        raise TypeError(
            f"The head cannot be fused: {heads.refusal(head) or 'it has no linear layer'}. "
            "suregrad.LinearCrossEntropyLoss takes any head."
        )
    fusion = record.fusion_of(found[0])
    if fusion is None or fusion not in report.heads_of(model) or fusion.model is None:
        fusion = record.Fusion(model, settings)
    for stale in [x for x in report.heads_of(model) if x is not fusion and x.obstacle]:
        if not any(record.fusion_of(each) is stale for each in model.modules()):
            _dissolve(stale)  # its head was replaced by one that it did not fuse
    fusion.settings, fusion.obstacle = settings, None
    for layer in found:
        body.unfuse_body(layer)
        head_layers.fuse_layer(layer, fusion, head.tied_module if is_tied else None)
    replacement.note_places(fusion, model, found[0] if is_tied else head)


def _dissolve(fusion: record.Fusion) -> None:
    for layer in list(fusion.layers):
        head_layers.unfuse_layer(layer)
    for parent in fusion.places:
        record.headless.pop(parent, None)
    fusion.places.clear()


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, so that the model's head returns real logits.

    Args:
        model: The model, which is changed in place. One that is not fused is left as it is.

    Returns:
        The same model.
    """
    for fusion in report.heads_of(model):
        _dissolve(fusion)
    body.unfuse_body(model)
    for layer in model.modules():
        head_layers.unfuse_layer(layer)
    hooks.update()
    return model
