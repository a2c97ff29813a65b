"""Muon (Jordan et al. 2024): momentum whose singular values are all pushed towards 1.

A game's constant background fills a few directions of each gradient. Under LaProp they drown the
rest for a long time; here every direction learns at one rate. `torch.optim.Muon` takes no
convolutions or blocks, and works in bfloat16, which many CPUs emulate slowly.
"""

import torch

import worldnets as wn

QUINTIC = 3.4445, -4.775, 2.0315  # Jordan's: five rounds take most singular values to 0.7 ... 1.2


def orthogonalize(x):
    """`(G, M, N)` with the same singular vectors, and singular values near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    # Each round multiplies x by a polynomial of x x^T, so only (M, M) matrices need to take part.
    (a, b, c), gram, total = QUINTIC, x @ x.mT, None
    for rounds_left in reversed(range(5)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        total = factor if total is None else factor @ total
        if rounds_left:
            gram = factor @ gram @ factor
    return total @ x


class Muon(torch.optim.Optimizer):
    """For matrices, `(blocks, in, out)` weights and convolutions. An entry moves by about `lr`."""

    def __init__(self, params, lr=1e-3, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state["average"] = torch.zeros_like(weight)
                state["average"].lerp_(weight.grad, 1 - group["momentum"])
                ahead = weight.grad.lerp(state["average"], group["momentum"])
                blocks = ahead if ahead.dim() == 3 else ahead.flatten(1)[None]
                rate = group["lr"] * max(blocks.shape[1:]) ** 0.5
                weight.sub_(orthogonalize(blocks).reshape(weight.shape), alpha=rate)


class Optimizer:
    """Muon for a model's matrices, and LaProp at six times the rate for its vectors."""

    def __init__(self, model, lr):
        self.model, self.lr, self.steps = model, lr, 0
        self.matrices = Muon(p for p in model.parameters() if p.dim() > 1)
        vectors = (p for p in model.parameters() if p.dim() < 2)
        self.vectors = wn.LaProp(vectors, betas=(0.9, 0.99), warmup=0)

    def minimize(self, loss, done):
        """One step. The rate falls to 0 as the share `done` goes from a half to 1."""
        self.model.zero_grad()
        loss.backward()
        self.steps += 1
        rate = self.lr * min(1, self.steps / 20, 2 * (1 - done))
        for optimizer, factor in (self.matrices, 1), (self.vectors, 6):
            optimizer.param_groups[0]["lr"] = rate * factor
            optimizer.step()
