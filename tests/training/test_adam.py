import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from worldnets.training import Adam


def weights():
    return [nn.Parameter(torch.randn(shape)) for shape in ((3, 2), (4,))]


def step(optimizer, grads):
    each = (weight for group in optimizer.param_groups for weight in group["params"])
    for weight, grad in zip(each, grads, strict=True):
        weight.grad = grad.clone()
    optimizer.step()


def random_grads(scale=1):
    return [scale * x.detach() for x in weights()]


@pytest.mark.parametrize("clip, apart", [(None, False), (2.0, False), (2.0, True)])
def test_it_equals_torchs_adamw_after_torchs_clipping(clip, apart):
    theirs = copy.deepcopy(ours := weights())
    options = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2}
    groups = [{"params": [x], "clip_set": i if apart else 0} for i, x in enumerate(ours)]
    optimizer, reference = Adam(groups, clip=clip, **options), torch.optim.AdamW(theirs, **options)
    for scale in 0.1, 5, 1, 20:
        step(optimizer, grads := random_grads(scale))
        theirs[0].grad, theirs[1].grad = grads
        for together in theirs if apart else [theirs]:
            nn.utils.clip_grad_norm_(together, clip or math.inf)
        reference.step()
        assert_close(ours, theirs)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_a_step_that_is_not_finite_is_as_if_it_had_never_been(bad, clip):
    theirs = copy.deepcopy(ours := weights())
    optimizer, reference = (Adam(each, 0.1, weight_decay=0.2, clip=clip) for each in (ours, theirs))
    for _ in range(2):
        step(optimizer, [torch.ones(3, 2), torch.tensor([1, 1, bad, 1])])
        step(optimizer, grads := random_grads())
        step(reference, grads)
    assert_close(ours, theirs, atol=0, rtol=0)
    assert optimizer.skipped == 2


def test_it_goes_on_from_a_state_dict_or_a_copy():
    optimizer = Adam(ours := weights(), 0.1, clip=1.0)
    step(optimizer, random_grads())
    step(optimizer, random_grads(math.nan))
    loaded, copied, grads = Adam(copy.deepcopy(ours)), copy.deepcopy(optimizer), random_grads(9)
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each in optimizer, loaded, copied:
        step(each, grads)
        assert_close(each.param_groups[0]["params"], ours)
        assert each.skipped == 1


def test_a_grad_scalers_gradients_are_unscaled_before_they_are_clipped():
    theirs, scaler = copy.deepcopy(ours := weights()), torch.amp.GradScaler("cpu")
    optimizer, reference = (Adam(each, 0.1, eps=1, clip=100) for each in (ours, theirs))
    scaler.scale(sum(x.square().sum() for x in ours)).backward()
    scaler.step(optimizer)
    step(reference, [2 * x.detach() for x in theirs])
    assert_close(ours, theirs)


def test_16_bit_weights_are_refused_unless_they_are_frozen():
    half = nn.Parameter(torch.ones(2).bfloat16())
    with pytest.raises(ValueError, match="Keep them in float32"):
        Adam([half])
    (weight, _), before = weights(), half.clone()
    optimizer, wanted = Adam([half.requires_grad_(False), weight], 0.5), weight - 0.5
    weight.sum().backward()
    optimizer.step()
    assert_close((half, weight), (before, wanted))


@pytest.mark.parametrize("clip", [0, -1, math.nan])
def test_a_limit_that_is_not_positive_is_refused(clip):
    with pytest.raises(ValueError, match="`clip` must be positive"):
        Adam(weights(), clip=clip)
