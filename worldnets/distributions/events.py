"""What all distributions share: event axes and checks of their arguments."""

from torch import Tensor

from worldnets._base.tensors import Array, constant
from worldnets.spaces import Vector
from worldnets.spaces.values import as_tensor


def per_element(spec: Vector, values: tuple[float, ...], like: Tensor) -> Tensor:
    """One number, or one per flat element, as a tensor that broadcasts against `spec.shape`."""
    return constant(values, like.dtype, like).reshape(spec.shape if len(values) > 1 else ())


def sum_event(x: Tensor, event_dims: int) -> Tensor:
    """Sum over the last `event_dims` axes."""
    return x.sum(tuple(range(-event_dims, 0))) if event_dims else x


def as_value(value: Array, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`value` on the device of `like`, refusing the `(B, 1)` against `(B,)` kind of broadcast."""
    value = as_tensor(value, like.device)
    found = tuple(value.shape)
    shared = min(len(found), len(shape))
    if shared and found[-shared:] != shape[-shared:] and any(n != 1 for n in shape):
        raise ValueError(f"Expected a value of shape {shape}, got {found}; reshape it to match.")
    return value


def check_family(first: object, second: object) -> None:
    """Raise unless the KL divergence between the two is defined here."""
    if type(first) is not type(second):
        raise TypeError(
            f"KL needs two distributions of one family, got {type(first).__name__} and "
            f"{type(second).__name__}."
        )
