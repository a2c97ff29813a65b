"""How each kind of key is scaled, coded and scored."""

import math

import torch
from torch import Tensor

from worldnets._base.tensors import check_range, constant, one_hot
from worldnets.distributions.discrete import Bernoulli, Categorical
from worldnets.distributions.regression import Regression, Scaling
from worldnets.spaces.specs import Discrete, Image, Spec, Vector
from worldnets.spaces.values import torch_dtype

Prediction = Bernoulli | Categorical | Regression


def scaling(spec: Image | Vector, symlog: bool) -> Scaling:
    """The key's scaling; `symlog` is the model's default, which the spec can overrule."""
    if isinstance(spec, Image) and spec.dtype == "uint8":
        return Scaling(torch.uint8, high=spec.high)
    wanted = symlog if spec.symlog is None else spec.symlog
    is_standardized = isinstance(spec, Vector) and (spec.mean, spec.std) != ((0.0,), (1.0,))
    standard = spec if isinstance(spec, Vector) and is_standardized else None
    return Scaling(torch_dtype(spec), symlog=wanted and spec.dtype != "bool", standard=standard)


def is_unit_range(spec: Image) -> bool:
    """Whether the scaled image lies in [0, 1]."""
    return spec.dtype in ("uint8", "bool")


def flatten_event(spec: Spec, value: Tensor) -> Tensor:
    """`(*B, *spec.shape)` to `(*B, elements)`."""
    lead = value.shape[: value.dim() - len(spec.shape)]
    return value.reshape(*lead, math.prod(spec.shape))


def _each(values: tuple[int, ...], like: Tensor) -> Tensor | int:
    return values[0] if len(values) == 1 else constant(values, torch.int64, like)


def one_hot_code(
    spec: Discrete, value: Tensor, dtype: torch.dtype, label: str, ignore: Tensor | None = None
) -> Tensor:
    """`(*B, *spec.shape)` to `(*B, spec.width)`. Rows under `ignore` `(*B, 1)` may be invalid."""
    index = flatten_event(spec, value).long() - _each(spec.start, value)
    if ignore is not None:
        index = torch.where(ignore, 0, index)
    sizes, starts = (v[0] if len(v) == 1 else list(v) for v in (spec.n, spec.start))
    check_range(index, _each(spec.n, value), label, f"{sizes} choices starting at {starts}")
    if len(spec.n) == 1:
        return one_hot(index, spec.n[0], dtype).flatten(-2)
    owners = constant(tuple(i for i, n in enumerate(spec.n) for _ in range(n)), torch.int64, value)
    classes = constant(tuple(k for n in spec.n for k in range(n)), torch.int64, value)
    return (index.index_select(-1, owners) == classes).to(dtype)


def flat_width(spec: Spec) -> int:
    """The width of `flat_code`."""
    return math.prod(spec.shape) if isinstance(spec, Image) else spec.width


def flat_code(spec: Spec, value: Tensor, dtype: torch.dtype, label: str, symlog: bool) -> Tensor:
    """`(*B, *spec.shape)` to what an MLP reads: one-hot codes, or scaled values."""
    if isinstance(spec, Discrete):
        return one_hot_code(spec, value, dtype, label)
    return flatten_event(spec, scaling(spec, symlog).encode(value, dtype))


def categorical(spec: Discrete, logits: Tensor, mask: Tensor | None = None) -> Categorical:
    """The distribution of `logits` `(*B, spec.width)`, with an optional `mask` laid out alike."""
    most = max(spec.n)
    if len(spec.n) > 1:  # pad each choice to the largest, and mask the padding
        offsets = [sum(spec.n[:i]) for i in range(len(spec.n))]
        cells = [(o, k, n) for o, n in zip(offsets, spec.n, strict=True) for k in range(most)]
        source = constant(tuple(o + min(k, n - 1) for o, k, n in cells), torch.int64, logits)
        real = constant(tuple(k < n for _, k, n in cells), torch.bool, logits)
        logits = logits.index_select(-1, source)
        mask = real if mask is None else mask.index_select(-1, source) & real
    start = _each(spec.start, logits)
    return Categorical(
        logits.unflatten(-1, (*spec.shape, most)),
        None if mask is None else mask.unflatten(-1, (*spec.shape, most)),
        event_dims=len(spec.shape),
        start=start.reshape(spec.shape) if isinstance(start, Tensor) else start,
        dtype=torch.bool if spec.dtype == "bool" else torch.int64,
    )


def prediction(spec: Spec, output: Tensor, symlog: bool, gaussian: bool) -> Prediction:
    """The distribution that a decoder's `output` for this key stands for."""
    if isinstance(spec, Discrete):
        return categorical(spec, output)
    if spec.dtype == "bool":
        return Bernoulli(output, event_dims=len(spec.shape))
    return Regression(output, scaling(spec, symlog), event_dims=len(spec.shape), gaussian=gaussian)


def describe(key: str, spec: Spec, symlog: bool) -> str:
    """One line of a routing table: the key, its form, and how it is scaled."""
    if isinstance(spec, Discrete):
        form, treatment = "discrete", f"one-hot of {spec.width}"
    else:
        form = f"{spec.layout} image" if isinstance(spec, Image) else "vector"
        scale = scaling(spec, symlog)
        treatment = f"/{scale.high}" if scale.high else "symlog" if scale.symlog else "unscaled"
    return f"{key or '(whole space)'}: {spec.dtype} {form} {spec.shape}, {treatment}"


def describe_loss(spec: Spec, gaussian: bool) -> str:
    """The name of the key's loss."""
    if isinstance(spec, Discrete) or spec.dtype == "bool":
        return "cross-entropy"
    return "unit Gaussian" if gaussian else "squared error"
