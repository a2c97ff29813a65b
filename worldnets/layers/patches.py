"""Images to square patches, and back."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from worldnets.layers.base import as_size


def patch_grid(size: tuple[int, int], patch: int) -> tuple[int, int]:
    """The rows and columns of patches that cover an image of that height and width."""
    patch = as_size(patch, "patch")
    return -(-size[0] // patch), -(-size[1] // patch)


def padded(x: Tensor, multiple: int) -> Tensor:
    """`(..., H, W)`, with zeros below and to the right until `multiple` divides both sides."""
    below, right = (-side % multiple for side in x.shape[-2:])
    return F.pad(x, (0, right, 0, below)) if below or right else x


def cropped(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """The inverse of `padded`. Even an idle crop would copy the gradient, in another layout."""
    return x if x.shape[-2:] == size else x[..., : size[0], : size[1]]


def patchify(images: Tensor, patch: int) -> Tensor:
    """`(*B, C, H, W)` to `(*B, patches, C * patch * patch)`, row by row.

    The bottom and right edges are padded with zeros to whole patches.

    >>> import torch
    >>> patchify(torch.zeros(2, 3, 84, 84), 16).shape
    torch.Size([2, 36, 768])
    """
    if images.dim() < 3:
        raise ValueError(f"patchify expects shape (..., C, H, W), got {tuple(images.shape)}.")
    patch = as_size(patch, "patch")
    return rearrange(
        padded(images, patch), "... c (h p) (w q) -> ... (h w) (c p q)", p=patch, q=patch
    )


def unpatchify(patches: Tensor, patch: int, size: tuple[int, int]) -> Tensor:
    """The inverse of `patchify`, for images whose height and width are `size`."""
    rows, columns = patch_grid(size, patch)
    if patches.dim() < 2 or patches.shape[-2] != rows * columns or patches.shape[-1] % patch**2:
        raise ValueError(
            f"Images of size {size} have patches (..., {rows * columns}, C * {patch**2}); got "
            f"{tuple(patches.shape)}. Pass the `patch` and the size that they were cut with."
        )
    pattern = "... (h w) (c p q) -> ... c (h p) (w q)"
    return cropped(rearrange(patches, pattern, h=rows, p=patch, q=patch), size)
