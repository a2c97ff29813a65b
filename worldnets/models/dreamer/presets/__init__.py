"""The published world models, as numbers and names.

Every preset takes changes to its fields as keywords:

>>> dreamer_v3("1m", deter=256).feature_dim
384

The numbers of the earlier Dreamers are from [danijar/dreamer](https://github.com/danijar/dreamer)
(`dreamer.py`, `models.py`), [danijar/dreamerv2](https://github.com/danijar/dreamerv2)
(`configs.yaml` under `atari`, `nets.py`) and
[danijar/dreamerv3](https://github.com/danijar/dreamerv3) (`configs.yaml` at 84ecf19, `nets.py` at
ec526b9). The last has no XS, so that size is SheepRL's. These presets differ from that code so:

- V1 has one KL term. Here it is two of weight 1, one for each side: the gradients are the same, but
  `out.loss` counts the KL twice.
- V1 learns continuation only on request. Pass `continuation=False` for its default.
- V1 has no networks for vectors, so it borrows those of V2.
- V2 squashes Atari's rewards with tanh. Do that in your own loop.
- V1 and V2 join features as stoch and deter, and V2's GRU reads input and state. Here both orders
  are reversed, which only permutes weights.
- A discrete observation is one-hot coded and scored by cross-entropy under every preset.

For DeepMind Control, the authors' V2 has no continuation, and `deter=200, hidden=200,
free_nats=1.0, dynamics_weight=0.8, representation_weight=0.2`.

Where SheepRL departs from the official code, the presets do not:

- An image's grid is flattened with its channels last, and V3's features are deter and stoch.
- V3's vector networks are 5 x 1024 at every size, unless you pass `units`. Its pixels have targets
  from 0 to 1, and its RSSM clips the actions.
- V2's loss is that for Atari.
"""

from worldnets.models.dreamer.presets.config import Config
from worldnets.models.dreamer.presets.published import (
    dreamer_v1,
    dreamer_v2,
    dreamer_v3,
    dreamer_v3_2023,
    r2dreamer,
    state_space,
    transformer,
)

__all__ = [
    "Config",
    "dreamer_v1",
    "dreamer_v2",
    "dreamer_v3",
    "dreamer_v3_2023",
    "r2dreamer",
    "state_space",
    "transformer",
]
