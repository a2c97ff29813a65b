"""The one boundary in front of native code: every array's shape, strides and dtype are checked."""

import functools
import re
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from worldnets._base.tensors import has_own_memory
from worldnets.accel.native.build import library

# Each kernel's arrays. A letter is a size that must agree wherever it stands, and a digit a fixed
# one. An array is contiguous float32, unless it is marked:
#   * any strides    + any strides but the last    ? may be None
#   ~ bfloat16, if all so marked are    ! bool    # uint8    % int64
# The C++ function takes the thread count, the sizes in the order in which they first appear, its
# options, and each array's pointer followed by its free strides.
_SIGNATURES = {
    "pack": "gkn* gpkw",
    "matmul": "gmk* gkn* gmn+ gmn+? gn?",
    "matmul_packed": "gmk* gpkw gmn+ gmn+? gn?",
    "norm_act": "mn~ n n n mn~",
    "norm_act_backward": "mn~ n n n mn~ mn~ 3n",
    "film": "fmn f2n fmn",
    "film_backward": "fmn f2n fmn fmn f2n",
    "gates": "mg3n~ mgn mgn",
    "gates_backward": "mg3n~ mgn mgn mg3n~ mgn",
    "standard_gates": "m3n m3n mn mn",
    "standard_gates_backward": "m3n m3n mn mn m3n m3n mn",
    "gaussian": "m2n mn? mn",
    "gaussian_backward": "m2n mn? mn m2n",
    "one_hot": "mgn mg? mgn",
    "one_hot_backward": "mgn mg? mgn mgn",
    "two_hot_mean": "mn n m",
    "two_hot_loss": "mn mk% mk m",
    "two_hot_loss_backward": "mn mk% mk m mn",
    "reset": "mn m1! n mn",
    "reset_backward": "mn m1! n mn mn 1n",
    "move": "mn+ mn+",
    "pool": "m2c2n~ mcn~ mcn#",
    "pool_backward": "mcn~ mcn# m2c2n~",
    "pooled_conv_backward": "mr2c2i okki mrco mrco# mr2c2i? tokki",
    "rollout": "mkn mta r rs 4n ghw glw gwo go mtn gmto",
    "winograd": "mrci oi33* o? mrco",
    "winograd_backward": "mrci mrco t33io",
}
_DTYPES = {"~": None, "!": torch.bool, "#": torch.uint8, "%": torch.int64}

Call = Callable[[int], None]
_Layout = tuple[torch.dtype | None, tuple[int, ...], tuple[int, ...]]  # with shape and strides


class _Array(NamedTuple):
    axes: str
    free_strides: int
    dtype: torch.dtype | None  # None for the call's own kind of float
    optional: bool


@functools.cache
def _signature(name: str) -> list[_Array]:
    arrays = []
    for axes, marks in re.findall(r"(\w+)(\S*)", _SIGNATURES[name]):
        free = len(axes) if "*" in marks else len(axes) - 1 if "+" in marks else 0
        arrays.append(_Array(axes, free, _DTYPES.get(marks, torch.float32), "?" in marks))
    return arrays


@functools.cache
def _export(name: str) -> Callable[..., int]:
    return getattr(library(), name)


def panel_shape(columns: int) -> tuple[int, int]:
    """How many panels hold a packed matrix of that many columns, and their width."""
    width = _export("panel_width")()
    return -(-columns // width), width


def lanes() -> int:
    """The floats in one of this build's vectors."""
    return _export("lanes")()


def multiplies_bfloat16() -> bool:
    """Whether this build's product can round its two sides to bfloat16."""
    return bool(_export("has_pairs")())


def bind(name: str, steps: int, *arrays: Tensor | None, options: tuple[float, ...] = ()) -> Call:
    """The kernel as a function of a step. Arrays with one more axis, of `steps`, advance on it."""
    layouts = tuple(None if x is None else _layout(x) for x in arrays)
    export, words, pointers = _arguments(name, steps, layouts, options)
    words, kernel = words[:], _export(export)
    words[0] = torch.get_num_threads()
    for place, x in zip(pointers, arrays, strict=True):
        words[place] = 0 if x is None else x.data_ptr()
    packed, count = words.tobytes(), len(words) // 2

    def run(step: int, keep_alive: object = arrays) -> None:
        if not 0 <= step < steps or not kernel(packed, count, step):
            raise RuntimeError(f"The kernel {name!r} has other arguments, or no step {step}.")

    return run


def call(name: str, *arrays: Tensor | None, options: tuple[float, ...] = ()) -> None:
    """Run a kernel once, on torch's thread count."""
    bind(name, 1, *arrays, options=options)(0)


def _layout(x: Tensor) -> _Layout:
    return (x.dtype, x.shape, x.stride()) if x.is_cpu and has_own_memory(x) else (None, (), ())


@functools.lru_cache(maxsize=4096)
def _arguments(
    name: str, steps: int, layouts: tuple[_Layout | None, ...], options: tuple[float, ...]
) -> tuple[str, "array[int]", list[int]]:
    """The export, its checked arguments without the threads and pointers, and where those go."""
    sizes, described = {"1": 1, "2": 2, "3": 3, "4": 4}, []
    halved = layouts[0] is not None and layouts[0][0] == torch.bfloat16
    for place, (layout, wanted) in enumerate(zip(layouts, _signature(name), strict=True)):
        dtype = wanted.dtype or (torch.bfloat16 if halved else torch.float32)
        found = _describe(layout, wanted, dtype, steps, sizes)
        if found is None:
            raise RuntimeError(
                f"The kernel {name!r} ({_SIGNATURES[name]}) cannot take the dtype, shape and "
                f"strides {layout} as array {place}. This is a fault in worldnets; "
                "wn.set_fast(model, False) avoids it."
            )
        described.append(found)
    if "p" in sizes and (sizes["p"], sizes["w"]) != panel_shape(sizes["n"]):
        raise RuntimeError(f"The kernel {name!r} was given a matrix that is not packed for it.")
    scalars = 0, *list(sizes.values())[4:], *array("q", array("d", options).tobytes())
    words, pointers = array("q", [word for value in scalars for word in (value, 0)]), []
    for found in described:
        pointers.append(len(words))
        words.extend(found)
    return f"run_{name}{'_bfloat16' * halved}", words, pointers


def _describe(
    layout: _Layout | None, wanted: _Array, dtype: torch.dtype, steps: int, sizes: dict[str, int]
) -> list[int] | None:
    """A null pointer and the free strides, each with its change per step; None for a misfit."""
    if layout is None:
        return [0, 0] * (1 + wanted.free_strides) if wanted.optional else None
    (found, shape, strides), advance = layout, 0
    if found != dtype:
        return None
    if len(shape) == len(wanted.axes) + 1 and shape[0] == steps:
        shape, strides, advance = shape[1:], strides[1:], strides[0] * dtype.itemsize
    if len(shape) != len(wanted.axes) or 0 in shape:
        return None
    for axis, size in zip(wanted.axes, shape, strict=True):
        if sizes.setdefault(axis, size) != size:
            return None
    dense = 1
    for i in range(len(shape) - 1, wanted.free_strides - 1, -1):
        if shape[i] > 1 and strides[i] != dense:
            return None
        dense *= shape[i]
    free = [word for stride in strides[: wanted.free_strides] for word in (stride, 0)]
    return [0, advance, *free]
