"""The families. Each has a folder, and a line here."""

from worldnets.core.registry import PAPERS, SUITS, register_model
from worldnets.models import diamond, dreamer, dreamer4, flow, jepa, pets, tdmpc2
from worldnets.models.dreamer import presets

register_model("dreamer_v1", dreamer.builder(presets.dreamer_v1))
register_model("dreamer_v2", dreamer.builder(presets.dreamer_v2))
register_model("dreamer_v3_2023", dreamer.builder(presets.dreamer_v3_2023))
register_model("dreamer_v3", dreamer.builder(presets.dreamer_v3))
register_model("transformer", dreamer.builder(presets.transformer))
register_model("state_space", dreamer.builder(presets.state_space))
register_model("r2dreamer", dreamer.builder(presets.r2dreamer))
register_model("dreamer4", dreamer4.Dreamer4.create)
register_model("tdmpc2", tdmpc2.TDMPC2Model.create)
register_model("lewm", jepa.LeWM.create)
register_model("dino_wm", jepa.DinoWM.create)
register_model("pets", pets.PETS.create)
register_model("flow", flow.Flow.create)
register_model("diamond", diamond.Diamond.create)

PAPERS |= dreamer.PAPERS | tdmpc2.PAPERS | {"pets": {"size": "published"}}
SUITS["flow"] = flow.suits, "the data has a camera, whose pixels it carries forward"
SUITS["pets"] = pets.suits, "the data has only vectors, whose change it predicts precisely"
SUITS["dreamer_v3"] = bool, "the data has grids or choices, which it predicts as such"
