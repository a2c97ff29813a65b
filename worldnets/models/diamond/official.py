"""Checkpoints of the authors' code, eloialonso/diamond."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from worldnets._base.files import PathLike, user_path
from worldnets.io.weights import assign_weights, read_settings, read_tensors
from worldnets.models.diamond.config import Config
from worldnets.models.diamond.model import Diamond
from worldnets.spaces import Discrete, Image
from worldnets.spaces.values import Device
from worldnets.training.standardizer import Standardizer

_NAMES = {
    r"^denoiser\.inner_model\.conv_in": "denoisers.0.unet.stem",
    r"^denoiser\.inner_model": "denoisers.0",
    r"^rew_end_model\.encoder": "judge.encoders.0",
    r"^rew_end_model": "judge",
    r"noise_emb\.weight": "noise.frequencies",
    r"act_emb(\.0)?": "action",
    r"cond_proj": "condition",
    r"norm_out\.norm": "norm",
    r"conv_out": "out",
    r"conv_in": "stem",
    r"mid_blocks\.resblocks": "middle",
    r"u_blocks\.(\d+)\.resblocks": r"ascent.\1",
    r"(?:d_)?blocks\.(\d+)\.resblocks": r"descent.\1",
    r"downsamples\.(\d+)\.conv": r"downs.\1",
    r"upsamples\.(\d+)\.conv": r"ups.\1.1",
    r"attn\.norm\.norm": "attention.norm",
    r"attn\.(qkv|out)_proj": r"attention.\1",
    r"\.proj\.": ".skip.",
    r"_l0$": "",
}


def load_diamond(checkpoint: PathLike, config: PathLike, *, device: Device = "cpu") -> Diamond:
    """The world model in an agent's checkpoint, in eval mode. Its actor and critic are left out.

    Only tensors and numbers are read. It takes uint8 frames with their channels last.

    Args:
        config: The run's YAML file, or the agent's alone, which leaves the sampler at its defaults.
    """
    saved, settings = read_tensors(user_path(checkpoint)), read_settings(user_path(config))
    try:
        agent = settings.get("agent", settings)
        state = _renamed(saved, len(agent["rew_end_model"]["channels"]))
        built = _config(agent, settings)
        channels = len(state["denoisers.0.out.bias"])
        positions = state["judge.lstm.weight_ih"].shape[1] // built.judge_channels[-1]
        side = math.isqrt(positions) << len(built.judge_channels) - 1
        spaces = (
            Image((side, side, channels), layout="HWC"),
            Discrete(state["judge.action.weight"].shape[1]),
        )
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{checkpoint} and {config} are no whole DIAMOND: {error!r}.") from None
    with torch.device("meta"):
        model = Diamond(*spaces, built)
    for name in "scale", "change_scale":  # of other keys, which there are none of
        state |= {f"{name}.{key}": x for key, x in Standardizer(0).state_dict().items()}
    return assign_weights(model, state, checkpoint).to(device).eval()


def _renamed(saved: Mapping[str, Tensor], levels: int) -> dict[str, Tensor]:
    state = {}
    for name, x in saved.items():
        for pattern, ours in (
            _NAMES | {rf"(encoders\.0)\.descent\.{levels}": r"\1.middle"}
        ).items():
            name = re.sub(pattern, ours, name)
        if not name.startswith("actor_critic."):
            state[name] = x.T if "action" in name else x[0] if "frequencies" in name else x
    return state


def _config(agent: Mapping[str, Any], run: Mapping[str, Any]) -> Config:
    denoiser, judge = agent["denoiser"], agent["rew_end_model"]
    fields = {"sigma_data": denoiser["sigma_data"], "sigma_offset": denoiser["sigma_offset_noise"]}
    fields |= {
        "history": denoiser["inner_model"]["num_steps_conditioning"],
        "memory": judge["lstm_dim"],
    }
    for prefix, net in ("", denoiser["inner_model"]), ("judge_", judge):
        levels = [level for level, attends in enumerate(net["attn_depths"], 1) if attends]
        fields |= {f"{prefix}width": net["cond_channels"], f"{prefix}attention": levels or None}
        fields |= {f"{prefix}{name}": net[name] for name in ("channels", "depths")}
    if sampler := run.get("world_model_env", {}).get("diffusion_sampler"):
        names = {
            "sigma_min": "sigma_min",
            "sigma_max": "sigma_max",
            "rho": "rho",
            "churn": "s_churn",
        }
        names |= {"churn_min": "s_tmin", "churn_noise": "s_noise"}
        fields |= {ours: float(sampler[theirs]) for ours, theirs in names.items()}
        fields |= {"steps": sampler["num_steps_denoising"], "heun": sampler["order"] == 2}
        if isinstance(highest := sampler["s_tmax"], int | float) and highest < math.inf:
            fields["churn_max"] = highest
    return Config(**fields)
