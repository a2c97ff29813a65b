"""Treat each key as the official code did, and check it against the saved weights."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from worldnets.models.dreamer.presets import Config
from worldnets.spaces import Discrete, Image, Schema, Vector
from worldnets.spaces.infer import Box, is_box
from worldnets.spaces.schema import listed_leaves
from worldnets.spaces.specs import Spec

# Official environments list these among their observations and actions; no network reads them.
_BOOKKEEPING = {"obs": r"reward|is_first|is_last|is_terminal|log/.*", "action": "reset"}
_HEADS = {"obs": "dec/vec", "action": "pol/head"}


def _box_spec(box: Box, images: bool) -> Spec:
    """The official rule goes by rank alone, and always divides pixels by 255."""
    shape, dtype = tuple(box.shape), np.dtype(box.dtype)
    if images and (len(shape) > 2 or (len(shape) == 2 and dtype == np.uint8)):
        return Image(shape, dtype)
    if dtype.kind == "b":
        return Discrete(2, shape=shape, dtype=bool)
    return Vector(shape, dtype, low=box.low, high=box.high)


class Keys:
    """A space as the run saw it; `name` is "obs" or "action".

    Attributes:
        schema: The space, with each leaf treated the official way.
        heads: The official path of the output layer of each key that is not an image.
        cameras: The image keys.
    """

    def __init__(self, space: object, name: str, params: Mapping[str, np.ndarray]) -> None:
        images, children = name == "obs", getattr(space, "spaces", space)
        if isinstance(children, Mapping):
            space = {
                key: child
                for key, child in children.items()
                if not re.fullmatch(_BOOKKEEPING[name], str(key))
            }
        boxes = {key: _box_spec(leaf, images) for key, leaf in listed_leaves(space) if is_box(leaf)}
        schema = Schema(space, name, overrides=boxes, images=images)
        self.cameras = [key for key, spec in schema.leaves.items() if isinstance(spec, Image)]
        vectors = [key for key in schema.leaves if key not in self.cameras]

        pattern = re.compile(rf"{_HEADS[name]}/(.+)/(logits|pred|mean)/bias")
        saved = {m[1]: (m[2], params[m[0]].size) for m in map(pattern.fullmatch, params) if m}
        names = list(saved) if vectors == [""] and len(saved) == 1 else vectors
        if sorted(names) != sorted(saved):
            raise ValueError(
                f"Images aside, the run has the {name} keys {sorted(saved)}, but the space has "
                f"{[key or '(a bare space)' for key in vectors]}. Pass the run's own keys."
            )
        self.heads, specs = {}, {}
        for key, official in zip(vectors, names, strict=True):
            self.heads[key] = f"{_HEADS[name]}/{official}"
            specs[key] = _fit(schema.leaves[key], schema.label(key), *saved[official])
        self.schema = Schema(schema, name, overrides=specs, images=images)

    def outputs(self, *real: str) -> dict[str, int]:
        """Path and width of each key's output layers: "logits", or for floats those in `real`."""
        specs = {k: s for k, s in self.schema.leaves.items() if not isinstance(s, Image)}
        return {
            f"{path}/{layer}": specs[key].width
            for key, path in self.heads.items()
            for layer in (["logits"] if isinstance(specs[key], Discrete) else real)
        }


def _fit(spec: Spec, label: str, layer: str, width: int) -> Spec:
    """`spec`, if it suits a saved output `layer` of that `width`."""
    size, one_hot = math.prod(spec.shape), layer == "logits"
    if one_hot and isinstance(spec, Vector) and not spec.dtype.startswith("float"):
        # Every integer array was coded one-hot, from 0. An official space excludes its upper
        # bound and a Gymnasium Box includes it, so the weights say which count it was.
        spans = np.subtract(spec.high, spec.low)
        if width % size == 0 and np.isin(width // size - spans, (0, 1)).all():
            return Discrete(width // size, shape=spec.shape, dtype=spec.dtype)
    if (
        not isinstance(spec, Image)
        and isinstance(spec, Discrete) == one_hot
        and spec.width == width
    ):
        if isinstance(spec, Vector) or len(spec.n) == 1:
            return spec
        raise ValueError(f"{label} has choices of unequal sizes {spec.n}, which no run can have.")
    found = f"discrete, with {width} classes in all" if one_hot else f"{width} real numbers"
    raise ValueError(f"In the run {label} is {found}, but its space is {spec}.")


def check_observations(obs: Keys, config: Config, params: Mapping[str, np.ndarray]) -> None:
    """Refuse what a `WorldModel` would accept but read differently from the run."""
    for key, spec in obs.schema.leaves.items():
        if isinstance(spec, Vector) and spec.symlog not in (None, config.symlog):
            raise ValueError(
                f"{obs.schema.label(key)} has symlog={spec.symlog}, but the run has "
                f"{config.symlog}. Leave `symlog` unset."
            )
    specs = {obs.schema.label(k): s for k, s in obs.schema.leaves.items() if isinstance(s, Image)}
    found = sum(spec.channels for spec in specs.values())
    channels = np.size(params.get("dec/imgout/bias", ()))
    if found != channels:
        shapes = {label: spec.shape for label, spec in specs.items()}
        raise ValueError(
            f"The run has {channels} image channels, but the space's images {shapes} have {found}. "
            "Pass every camera, with its channels last or as wn.spaces.Image(layout=...)."
        )
    for label, spec in specs.items():
        if spec.dtype != "uint8" or spec.high != 255:
            raise ValueError(f"{label} must be uint8 up to 255, as in every run; got {spec}.")
        if any(spec.size != other.size for other in specs.values()):
            raise ValueError(f"A run's cameras all have one size, but {list(specs)} differ.")
        for mults in (config.mults, config.decoder_mults or config.mults):
            cell = 2 ** len(mults)
            if any(side % cell or not 3 <= side // cell <= 16 for side in spec.size):
                raise ValueError(
                    f"{label} has the size {spec.size}, but the run's sides were multiples of "
                    f"{cell} from {3 * cell} to {16 * cell}. Resize frames as its environment did."
                )


def decoder_cameras(obs: Keys, camera_order: Sequence[str] | None) -> list[str]:
    """The order of the decoder's channels: the environment's, which the run does not record."""
    if camera_order is None:
        if len(obs.cameras) > 1:
            raise ValueError(
                "A run does not record in which order its environment listed its cameras, and a "
                f"wrong one swaps the decoded images. Pass camera_order={obs.cameras}, rearranged "
                "as in that environment's `obs_space`."
            )
        return obs.cameras
    if isinstance(camera_order, str) or sorted(camera_order) != sorted(obs.cameras):
        raise ValueError(
            f"`camera_order` must list each of {sorted(obs.cameras)} once, got {camera_order!r}."
        )
    return list(camera_order)
