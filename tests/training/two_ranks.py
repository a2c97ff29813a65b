"""Work for one of two processes. Given no rank, each job does the same on the joined batch."""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import worldnets as wn
from tests.observations.samples import random_batch, scramble, small
from tests.training.tiny import PRESETS, tiny_batch, tiny_model
from worldnets import accelerate, set_fast, training
from worldnets.training import FlatAdam, flatten_gradients, flatten_parameters, frozen


def rows(rank):
    return slice(None) if rank is None else slice(2 * rank, 2 * rank + 2)


def parallel(module, rank):
    return module if rank is None else DistributedDataParallel(module)


def flat_adam(rank):
    torch.manual_seed(rank or 0)
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    optimizer = FlatAdam(net)
    optimizer.sync()
    torch.manual_seed(5)
    for x in torch.randn(5, 4, 3).double():
        optimizer.update(training.flat_grad(net(x[rows(rank)]).square().mean(), net), 0.01)
    return flatten_parameters(net)


def world_models(rank):
    """Three steps of each world model, with an actor that learns through it in between."""
    results = {}
    for preset in PRESETS:
        model = tiny_model(preset, seed=rank or 0).double()
        actor = nn.Linear(model.feature_dim, 2).double()
        learner, policy = parallel(model, rank), parallel(actor, rank)
        optimizer = training.LaProp(
            [*model.parameters(), *actor.parameters()], 0.01, eps=1e-6, warmup=0
        )
        for step in range(3):
            optimizer.zero_grad()
            out = learner(tiny_batch(rows(rank), seed=step), sample=False)
            out.loss.backward()
            with frozen(model):
                dream, _ = model.rssm.rollout(
                    out.last.detach(), lambda s, f=policy: f(s.features).tanh(), 2, sample=False
                )
                reward = model.reward.predict(dream.features)
                loss = reward.loss(torch.ones_like(reward.mean)).mean()
            loss.backward()
            optimizer.step()
        results[preset] = [
            flatten(net)
            for net in (model, actor)
            for flatten in (flatten_gradients, flatten_parameters)
        ]
    return results


def accelerated(rank):
    """The gradients of a second step: accelerated under DDP, and on the plain path when alone."""
    results = {}
    for preset in PRESETS:
        model = tiny_model(preset, seed=rank or 0)
        learner = parallel(set_fast(model, False) if rank is None else accelerate(model), rank)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(2):
            optimizer.zero_grad()
            learner(tiny_batch(rows(rank), seed=step), sample=False).loss.backward()
            optimizer.step()
        results[preset] = flatten_gradients(model)
    return results


def other_presets(rank):
    """The gradients of a second step."""
    results, spaces = {}, tiny_model()
    for preset in ("transformer", "state_space"):
        torch.manual_seed(rank or 0)
        config = small(preset, free_nats=0, mults=(1, 2), decoder_blocks=2)
        model = scramble(wn.WorldModel(spaces.obs_space, spaces.action_space, config)).double()
        learner, optimizer = parallel(model, rank), torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(2):
            optimizer.zero_grad()
            learner(tiny_batch(rows(rank), step), sample=False).loss.backward()
            optimizer.step()
        results[preset] = flatten_gradients(model)
    return results


def batch_statistics(rank):
    """The gradients of losses that compare a batch's rows. Only rank 1 has a placeholder."""

    def model_of(preset, objectives=None, **changes):
        torch.manual_seed(0)
        spaces = wn.spaces.Vector(2), wn.spaces.Discrete(3)
        return scramble(
            wn.WorldModel(*spaces, small(preset, **changes), objectives=objectives)
        ).double()

    results, batch = {}, random_batch(plain := model_of("v1", free_nats=0), 4, 3)
    missing = torch.arange(12).view(4, 3) == 11
    kl = plain(batch, sample=False).losses["dynamics"].detach()
    floor = (kl[~missing].mean() + min(kl[:2].mean(), kl[2:][~missing[2:]].mean())).item() / 2
    models = {
        "redundancy": model_of("r2dreamer"),
        "infonce": model_of("r2dreamer", objective="infonce"),
        "sigreg": model_of("v3", {"sigreg": wn.objectives.SIGReg(4)}),
        "lewm": scramble(wn.create_model("lewm", plain.obs_space, plain.action_space)).double(),
        "floor": model_of("v1", free_nats=floor),  # above one rank's mean, and below that of both
    }
    batch |= {} if rank == 0 else {"obs_missing": missing}
    for name, model in models.items():
        learner, generator = parallel(model, rank), torch.Generator().manual_seed(0)
        own = {key: x[rows(rank)] for key, x in batch.items()}
        learner(own, sample=False, generator=generator).loss.backward()
        results[name] = flatten_gradients(model)
    return results


def dreamer(rank):
    """Three updates of the whole agent, on returns that are wide enough to be scaled."""
    torch.manual_seed(rank or 0)
    config, actions = small("v3", free_nats=0, reward_output="gaussian"), wn.spaces.Discrete(3)
    model = wn.WorldModel(wn.spaces.Vector(2), actions, config)
    actor = wn.Actor.from_preset(config, actions, layers=1)
    critic = wn.Critic.from_preset(config, layers=1, slow_rate=0.5)
    agent = scramble(wn.Dreamer(model, actor, critic, horizon=2)).double()
    agent.return_norm = training.ReturnNorm(0.5, min_scale=1e-3)
    learner, optimizer = (
        parallel(agent, rank),
        wn.LaProp(agent.parameters(), 0.01, eps=1e-6, warmup=0),
    )
    for step in range(3):
        optimizer.zero_grad()
        torch.manual_seed(step)
        batch = {name: x[rows(rank)] for name, x in random_batch(model, 4, 3).items()}
        learner(batch, sample=False).loss.backward()
        optimizer.step()
        agent.update_slow()
    return dict(agent.state_dict()) | {"gradients": flatten_gradients(agent.actor)}


def normalizers(rank):
    """The ranks' batches differ in size, and one is empty."""
    torch.manual_seed(0)
    norms = nn.ModuleList([training.ReturnNorm(0.5), training.ValueNorm(1, 1, 0.9, True)])
    for cut, x in zip((3, 0, 9), 10 * torch.randn(3, 10), strict=True):
        for norm in norms:
            norm.update(x if rank is None else x.tensor_split([cut])[rank], pool=rank is not None)
    return dict(norms.state_dict())


def unequal_gradients(rank):
    """Gradients 1 and 3, and a second parameter that has one on rank 0 alone."""
    results = []
    for average in (True, False):
        both, lonely = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        (3 * both if rank else both + 8 * lonely).backward()
        optimizer = FlatAdam([both, lonely], beta1=0, scale_grad_by_procs=average)
        optimizer.update(flatten_gradients([both, lonely]), 0.1)
        results.append(optimizer.m.tolist())
    return results


def failures(rank):
    def message(call):
        try:
            call()
        except (AssertionError, ValueError) as error:
            return f"{type(error).__name__}: {error}"

    strayed = FlatAdam([torch.full((2,), float(rank))])
    return {
        "check": message(strayed.check_synced),
        "first update": message(lambda: strayed.update(torch.ones(2), 0.1)),
        "gradient": message(lambda: FlatAdam([torch.ones(2)]).update(torch.ones(2 - rank), 0.1)),
        "model": message(FlatAdam([torch.ones(2 + rank)]).sync),
    }


def subgroups(rank):
    """Each rank in a group of its own, where rank 1 is the first."""
    group, weight = [dist.new_group([0]), dist.new_group([1])][rank], torch.zeros(1)
    FlatAdam([weight], comm=group).update(torch.tensor([2.0 * rank - 1]), 0.5)
    return weight.item()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    jobs = [flat_adam, world_models, other_presets, dreamer, accelerated, normalizers]
    jobs += [batch_statistics, unequal_gradients, failures, subgroups]
    torch.save({job.__name__: job(rank) for job in jobs}, folder / f"{rank}.pt")
    dist.destroy_process_group()
