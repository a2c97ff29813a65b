"""Parameters and gradients as one vector: tensors in order, each row-major, frozen ones too."""

from collections.abc import Iterable

import torch
from torch import Tensor

from worldnets.spaces.values import as_tensor
from worldnets.training.parameters import Tensors, numel, tensor_list


def _join(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(0)
    return torch.cat([tensor.to_dense().reshape(-1).to(tensors[0].device) for tensor in tensors])


def unflatten(vector: object, like: list[Tensor]) -> list[Tensor]:
    """Slices of `vector` with the shapes of `like`."""
    vector = as_tensor(vector, label="The flat vector")
    if vector.shape != (numel(like),):
        raise ValueError(
            f"The flat vector must have shape ({numel(like)},), one value for each element of the "
            f"{len(like)} tensors, frozen ones included; got {tuple(vector.shape)}."
        )
    pieces = vector.split([tensor.numel() for tensor in like]) if like else ()
    return [piece.reshape(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def flatten_parameters(parameters: Tensors, *, detach: bool = True) -> Tensor:
    """A 1-D copy of a module's parameters, or of any tensors.

    >>> flatten_parameters([torch.eye(2), torch.tensor(5.0)])
    tensor([1., 0., 0., 1., 5.])
    """
    return _join([tensor.detach() if detach else tensor for tensor in tensor_list(parameters)])


@torch.no_grad()
def assign_parameters(parameters: Tensors, vector: object) -> None:
    """The in-place inverse of `flatten_parameters`. Each tensor keeps its dtype and layout."""
    tensors = tensor_list(parameters)
    for tensor, piece in zip(tensors, unflatten(vector, tensors), strict=True):
        tensor.copy_(piece)


def flatten_gradients(parameters: Tensors, grads: Iterable[Tensor | None] | None = None) -> Tensor:
    """Each parameter's `.grad`, or its entry in `grads`, joined. A missing one gives zeros."""
    tensors = tensor_list(parameters)
    grads = [tensor.grad for tensor in tensors] if grads is None else list(grads)
    if len(grads) != len(tensors):
        raise ValueError(
            f"Got {len(grads)} gradients for {len(tensors)} parameters. Use None for a missing one."
        )
    pieces = []
    for index, (tensor, grad) in enumerate(zip(tensors, grads, strict=True)):
        piece = torch.zeros_like(tensor) if grad is None else as_tensor(grad)
        if piece.numel() != tensor.numel():
            raise ValueError(
                f"Gradient {index} has shape {tuple(piece.shape)}, but its parameter has "
                f"{tuple(tensor.shape)}. Give both in the same order."
            )
        pieces.append(piece)
    return _join(pieces)


@torch.no_grad()
def assign_gradients(parameters: Tensors, vector: object) -> None:
    """Set every `.grad` to a copy of its slice of `vector`."""
    tensors = tensor_list(parameters)
    for tensor, piece in zip(tensors, unflatten(vector, tensors), strict=True):
        tensor.grad = torch.empty_like(tensor).copy_(piece)


def flat_grad(
    output: Tensor,
    parameters: Tensors,
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> Tensor:
    """The gradient of a scalar as one vector, with zeros for unused and frozen parameters.

    `.grad` is left alone. `retain_graph` follows `create_graph` unless it is given.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> gradient = flat_grad((x**3).sum(), [x], create_graph=True)
    >>> flat_grad(gradient @ torch.ones(2), [x])  # a Hessian-vector product
    tensor([ 6., 12.])
    """
    if output.numel() != 1:
        raise ValueError(f"`output` must be a scalar, got {tuple(output.shape)}; take its mean.")
    tensors = tensor_list(parameters)
    if not tensors:
        raise ValueError("Got no parameters. A generator can be used only once: pass the module.")
    live = [tensor for tensor in tensors if tensor.requires_grad]
    grads = iter(
        torch.autograd.grad(
            output, live, create_graph=create_graph, retain_graph=retain_graph, allow_unused=True
        )
        if live
        else ()
    )
    return flatten_gradients(tensors, [next(grads) if t.requires_grad else None for t in tensors])
