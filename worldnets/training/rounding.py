"""Steps that are smaller than a 16-bit weight can show."""

import torch
from torch import Tensor


def is_16_bit(x: Tensor) -> bool:
    """Whether `x` is float16 or bfloat16."""
    return x.dtype in (torch.float16, torch.bfloat16)


def subtract_with_remainder(weight: Tensor, step: Tensor, remainder: Tensor) -> None:
    """`weight -= step`, with what rounding loses kept in the float32 `remainder` for next time."""
    exact = weight + (remainder - step)
    weight.copy_(exact)
    remainder.copy_(exact - weight)
