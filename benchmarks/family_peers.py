"""TorchRL 0.15's TD-MPC2 and stable-worldmodel 0.1.1's LeWM, at the published sizes.

Each function gives the peer's jobs by name, and its number of trainable parameters. `tuned`
compiles whatever the peer spends its time in.
"""

import contextlib
import functools
import importlib
import importlib.util
import io
import sys
import types

import torch
from torch import nn


def trainable(module):
    return sum(x.numel() for x in module.parameters() if x.requires_grad)


def torchrl_tdmpc2(model, batch, tuned):
    from tensordict import TensorDict
    from torchrl.modules import TdMpc2Planner
    from torchrl.objectives import TdMpc2Loss
    from torchrl.trainers.algorithms.configs import modules
    from torchrl.trainers.algorithms.tdmpc2 import TdMpc2OptimizationStepper

    obs, device = batch["obs"], batch["obs"].device
    sizes = {"latent_dim": model.config.latent_dim, "action_dim": model.action_dim}
    world = modules._make_tdmpc2_world_model(observation_dim=obs.shape[-1], **sizes, device=device)
    policy = modules._make_tdmpc2_policy_prior(**sizes, device=device)
    q = modules._make_tdmpc2_q_ensemble(**sizes, device=device)
    loss, planner = TdMpc2Loss(world, policy, q), TdMpc2Planner(world, policy, q)
    if tuned:
        loss.model_loss = torch.compile(loss.model_loss)
        loss.actor_loss_from_latents = torch.compile(loss.actor_loss_from_latents)
        planner._estimate_value = torch.compile(planner._estimate_value)

    groups = [*world.parameters(), *q.q_params.parameters()], policy.parameters()
    stepper = TdMpc2OptimizationStepper(
        loss, *(torch.optim.Adam(x, 3e-4, fused=True) for x in groups)
    )
    trainer = types.SimpleNamespace(loss_module=loss, clip_norm=20.0, clip_grad_norm=True)
    reward = batch["reward"][:, 1:, None]
    after = {"observation": obs[:, 1:], "reward": reward, "terminated": reward.isnan()}
    before = {"observation": obs[:, :-1], "action": batch["prev_action"][:, 1:]}
    steps = TensorDict(before | {"next": after}, reward.shape[:2])
    now = TensorDict({"observation": obs[0, 0], "is_init": reward.new_ones(1).bool()})
    jobs = {"update": lambda: stepper.step(trainer, steps), "plan": lambda: planner(now.clone())}
    return jobs, trainable(loss)


def _stable_worldmodel(name):
    """One of its modules, without the package's environments and data stack."""
    root = importlib.util.find_spec("stable_worldmodel").submodule_search_locations[0]
    for folder in ("", ".wm", ".wm.lewm", ".solver"):
        package = types.ModuleType(f"stable_worldmodel{folder}")
        package.__path__ = [root + folder.replace(".", "/")]
        package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None, is_package=True)
        package.__spec__.submodule_search_locations = package.__path__
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"stable_worldmodel.{name}")


def stable_worldmodel_lewm(model, batch, tuned, *, horizon, candidates, elites, iterations):
    from gymnasium.spaces import Box
    from transformers import ViTConfig, ViTModel

    parts, config, device = _stable_worldmodel("wm.lewm.module"), model.config, batch["obs"].device
    width, actions = config.embed_dim, model.action_dim
    vit = ViTConfig(
        hidden_size=width,
        num_hidden_layers=config.encoder_layers,
        num_attention_heads=config.encoder_heads,
        intermediate_size=4 * width,
        patch_size=config.patch,
    )
    predictor = parts.Predictor(
        num_frames=config.history,
        depth=config.layers,
        heads=config.heads,
        mlp_dim=config.hidden,
        input_dim=width,
        hidden_dim=width,
    )
    projector = functools.partial(parts.MLP, width, config.projector_hidden, width, nn.BatchNorm1d)
    peer = _stable_worldmodel("wm.lewm.lewm").LeWM(
        ViTModel(vit, add_pooling_layer=False),
        predictor,
        parts.Embedder(actions, emb_dim=width),
        projector(),
        projector(),
    )
    peer.to(device).eval()
    if tuned:
        peer.predict = torch.compile(peer.predict, dynamic=False)
    solver = _stable_worldmodel("solver.cem").CEMSolver(
        peer, num_samples=candidates, n_steps=iterations, topk=elites, device=device
    )
    plan = types.SimpleNamespace(horizon=horizon, action_block=1)
    solver.configure(action_space=Box(-1, 1, (1, actions)), n_envs=1, config=plan)
    frames = batch["obs"][:1].movedim(-1, -3) / 255
    info = {"pixels": frames[:, :1], "goal": frames[:, -1:], "action": batch["prev_action"][:1, :1]}

    def search():
        with contextlib.redirect_stdout(io.StringIO()):
            solver(dict(info))

    return {"plan": search}, trainable(peer)
