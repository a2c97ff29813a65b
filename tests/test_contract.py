"""What every public module promises. A new one fails here until `CASES` has an entry for it."""

import copy
import importlib
import io
import math
import pickle
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torchinfo
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import worldnets as wn
from tests.observations.samples import PRESETS, random_batch, random_value, scramble, small
from worldnets import rssm
from worldnets.spaces import Discrete, Image, Vector

ANY_LEADS = ((), (1,), (2, 3), (0,), (2, 0))
ONE_AXIS = ((1,), (3,), (0,))
OBS = {"image": Image((10, 12, 3)), "speed": Vector(()), "tools": Discrete([3, 2], start=1)}
ACTIONS = {"grip": Discrete(3), "move": Vector((2,), low=-2, high=2)}
HALVING = {"kernel_size": 4, "stride": 2, "padding": 1}
NARROW = {"depth": 2, "units": 8, "layers": 1}
MODE = {"sample": False}


@dataclass
class Case:
    build: Callable
    inputs: Callable  # (module, *lead) to the arguments of `forward`
    keywords: dict = field(default_factory=dict)
    leads: tuple = ANY_LEADS
    rows: Callable = lambda output: output  # the part of the output that has the leading axes
    slow: bool = False  # to trace: only the slow run compiles and exports it
    name: str = ""


def floats(*shapes):
    return lambda _, *lead: tuple(torch.randn(*lead, *shape) for shape in shapes)


class GaussianMean(rssm.Latent):
    """`Latent` is a base class; this is the least that a subclass adds."""

    def draw(self, params, noise):
        return params if noise is None else params + noise


def warmed(norm, *shape):
    if not next(norm.buffers()).is_meta:
        norm.update(3 * torch.randn(50, *shape) + 1)
    return norm


def make_rssm(preset):
    return wn.WorldModel(Vector((2,)), ACTIONS, small(preset)).rssm


class LeakyCore(nn.Linear):
    def initial(self, rows):
        return (torch.zeros(rows, 4),)

    def forward(self, deter, stoch, action, carry):
        memory = 0.5 * carry[0] + super().forward(torch.cat((deter, stoch, action), -1))
        return memory.tanh(), (memory,)


def make_recurrent():
    latent = rssm.GaussianLatent(4, 8, 2, hidden=6)
    return wn.dynamics.RecurrentDynamics(LeakyCore(4 + 2 + 5, 4), latent, ACTIONS)


def rssm_inputs(_, *lead):
    lead = (*lead, 2)
    return torch.randn(*lead, 8), random_value(ACTIONS, *lead), torch.rand(lead) < 0.3


def per_preset(make):
    return [make(preset) for preset in PRESETS]


CASES = {
    wn.MLP: [
        Case(lambda: wn.MLP(4, 3, [6, 5], norm_layer=wn.LayerNorm), floats((4,))),
        Case(
            lambda: wn.MLP((2, 2), 3, [6], norm_layer=nn.BatchNorm1d, flatten_dim=-2),
            floats((2, 2)),
            name="batch_norm",
        ),
    ],
    wn.CNN: [
        Case(
            lambda: wn.CNN(2, [4, 3], layer_args=HALVING, norm_layer=wn.LayerNorm),
            floats((2, 8, 8)),
        )
    ],
    wn.DeCNN: [Case(lambda: wn.DeCNN(2, [4, 3], layer_args=HALVING), floats((2, 2, 3)))],
    wn.NatureCNN: [Case(lambda: wn.NatureCNN(1, 8, 36), floats((1, 36, 36)))],
    wn.ResidualCNN: [
        Case(lambda: wn.ResidualCNN(2, 8, (7, 8), channels=[4], blocks=1), floats((2, 7, 8)))
    ],
    wn.ResidualMLP: [Case(lambda: wn.ResidualMLP(4, 3, 6, 1), floats((4,)))],
    wn.EnsembleMLP: [
        Case(
            lambda: wn.EnsembleMLP(4, 3, [6], members=5, layer_norm=True),
            floats((4,)),
            rows=lambda output: output.movedim(0, -1),
        )
    ],
    wn.NormedLinear: [Case(lambda: wn.NormedLinear(4, 6), floats((4,)))],
    wn.BlockLinear: [Case(lambda: wn.BlockLinear(4, 6, 2), floats((4,)))],
    wn.PooledConv2d: [Case(lambda: wn.PooledConv2d(2, 3), floats((2, 4, 6)))],
    wn.UpsampleConv2d: [Case(lambda: wn.UpsampleConv2d(2, 3), floats((2, 2, 3)))],
    wn.LayerNorm: [Case(lambda: wn.LayerNorm(4), floats((4,)))],
    wn.RMSNorm: [Case(lambda: wn.RMSNorm(4), floats((4,)))],
    wn.SimNorm: [Case(lambda: wn.SimNorm(2), floats((4,)))],
    # These two find the channels on axis 1. Inside a CNN they too get any leading dimensions.
    wn.LayerNormChannelLast: [
        Case(lambda: wn.LayerNormChannelLast(4), floats((4, 2, 3)), leads=ONE_AXIS)
    ],
    wn.ChannelRMSNorm: [Case(lambda: wn.ChannelRMSNorm(4), floats((4, 2, 3)), leads=ONE_AXIS)],
    wn.LayerNormGRUCell: [
        Case(
            lambda: wn.LayerNormGRUCell(3, 4, layer_norm_cls=wn.LayerNorm),
            floats((3,), (4,)),
            leads=((), *ONE_AXIS, (1, 3), (1, 0)),  # of two axes, the first is one time step
        )
    ],
    wn.BlockGRUCell: [Case(lambda: wn.BlockGRUCell(3, 8, 2), floats((3,), (8,)))],
    wn.ScalarHead: [
        Case(lambda: wn.ScalarHead(4, units=6, bins=9), floats((4,))),
        Case(lambda: wn.ScalarHead(4, "bernoulli", units=6), floats((4,)), name="bernoulli"),
    ],
    wn.MultiEncoder: [
        Case(
            lambda: wn.MultiEncoder.from_space(OBS, **NARROW),
            lambda _, *lead: (random_value(OBS, *lead),),
        )
    ],
    wn.MultiDecoder: [Case(lambda: wn.MultiDecoder.from_space(OBS, 5, **NARROW), floats((5,)))],
    rssm.BlockGRUCore: [
        Case(lambda: rssm.BlockGRUCore(8, 3, 2, 5, blocks=2), floats((8,), (3,), (2,)))
    ],
    rssm.GRUCore: [
        Case(lambda: rssm.GRUCore(8, 3, 2, 5), floats((8,), (3,), (2,))),
        Case(
            lambda: rssm.GRUCore(8, 3, 2, 5, layer_norm=False),
            floats((8,), (3,), (2,)),
            name="plain",
        ),
    ],
    rssm.Latent: [Case(lambda: GaussianMean(4, 3, 2, (2,), hidden=6), floats((4,), (3,)))],
    rssm.CategoricalLatent: [
        Case(lambda: rssm.CategoricalLatent(4, 3, 2, 5, hidden=6), floats((4,), (3,)))
    ],
    rssm.GaussianLatent: [Case(lambda: rssm.GaussianLatent(4, 3, 2, hidden=6), floats((4,), (3,)))],
    wn.RSSM: per_preset(
        lambda preset: Case(
            lambda: make_rssm(preset), rssm_inputs, MODE, slow=preset != "v1", name=preset
        )
    ),
    wn.dynamics.RecurrentDynamics: [Case(make_recurrent, rssm_inputs, MODE)],
    wn.WorldModel: per_preset(
        lambda preset: Case(
            lambda: wn.WorldModel(OBS, ACTIONS, small(preset, free_nats=0.0)),
            lambda model, *lead: (random_batch(model, *lead, 2),),
            MODE,
            rows=lambda output: output[1:],
            slow=preset != "v3",
            name=preset,
        )
    ),
    wn.Actor: [Case(lambda: wn.Actor(4, ACTIONS, units=6, layers=1), floats((4,)))],
    wn.Critic: [Case(lambda: wn.Critic(4, units=6, layers=1, bins=9), floats((4,)))],
    wn.Harmonizer: [Case(wn.Harmonizer, lambda _, *lead: (torch.rand(*lead, 2),))],
    wn.ValueNorm: [Case(lambda: warmed(wn.ValueNorm(3, beta=0.5), 3), floats((3,)))],
    wn.ReturnNorm: [Case(lambda: warmed(wn.ReturnNorm(0.5)), floats((3,)))],
}


def each_case(tracing=False):
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(
                case,
                id="-".join(filter(None, (kind.__name__, case.name))),
                marks=[pytest.mark.slow] if tracing and case.slow else [],
            )
            for kind, cases in CASES.items()
            for case in cases
        ],
    )


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)


def moved(tree, device=None, dtype=None):
    return tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), tree
    )


def prepare(case, device, lead=(3,)):
    module = scramble(case.build()).eval()
    return module.to(device), moved(case.inputs(module, *lead), device)


def objective(output):
    """A scalar that weighs each output differently, since a softmax's plain sum is constant."""
    leaves = [x.float() for x in tree_leaves(output) if x.is_floating_point()]
    return sum(
        (x.flatten() * torch.arange(1, x.numel() + 1, device=x.device).sin()).sum() for x in leaves
    )


def trainable(module):
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def gradients(module, output):
    parameters = list(trainable(module).values())
    return torch.autograd.grad(objective(output), parameters) if parameters else ()


def public_modules():
    names = [found.name for found in pkgutil.walk_packages(wn.__path__, "worldnets.")]
    homes = [wn, *(importlib.import_module(name) for name in names if "._" not in name)]
    exported = [getattr(home, name) for home in homes for name in getattr(home, "__all__", ())]
    return {
        kind
        for kind in exported
        if isinstance(kind, type) and issubclass(kind, nn.Module) and kind is not nn.Module
    }


def test_every_public_module_has_a_case():
    assert public_modules() == set(CASES)
    for kind, cases in CASES.items():
        assert cases and all(isinstance(case.build(), kind) for case in cases)


@each_case()
@torch.no_grad()
def test_leading_dimensions_only_arrange_the_rows(case, device):
    module, flat = prepare(case, device, (6,))
    expected = case.rows(module(*flat, **case.keywords))
    for lead in case.leads:

        def arrange(x, lead=lead):
            return x[: math.prod(lead)].reshape((*lead, *x.shape[1:]))

        output = case.rows(module(*tree_map(arrange, flat), **case.keywords))
        assert_close(output, tree_map(arrange, expected), atol=1e-4, rtol=1e-4)


@each_case()
def test_an_empty_batch_gives_zero_gradients(case, device):
    module, inputs = prepare(case, device, (0,))
    for gradient in gradients(module, module(*inputs, **case.keywords)):
        assert not gradient.any()


@each_case()
def test_gradients_reach_every_parameter_and_inputs_stay_untouched(case, device):
    module, inputs = prepare(case, device)
    before = copy.deepcopy(inputs)
    found = gradients(module, module(*inputs, **case.keywords))
    for name, gradient in zip(trainable(module), found, strict=True):
        assert gradient.isfinite().all() and gradient.any(), name
    assert_close(inputs, before, atol=0, rtol=0)


@each_case()
def test_torchinfo_counts_every_parameter_once(case, device):
    module, inputs = prepare(case, device)
    total = sum(parameter.numel() for parameter in module.parameters())
    learnt = sum(parameter.numel() for parameter in trainable(module).values())
    for table in (
        torchinfo.summary(module, input_data=inputs, verbose=0),
        wn.summary(module, *inputs),
        wn.summary(module),
    ):
        assert (table.total_params, table.trainable_params) == (total, learnt)
        assert type(module).__name__ in str(table)


@each_case()
def test_copies_made_after_a_forward_pass_are_equal_and_apart(case, device):
    module, inputs = prepare(case, device)
    expected = module(*inputs, **case.keywords)
    file, loaded = io.BytesIO(), case.build().to(device).eval()
    torch.save(module.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded
    scramble(module)
    for twin in copies:
        assert_close(twin(*inputs, **case.keywords), expected)


@each_case()
def test_reset_parameters_after_meta_construction_sets_everything(case, device):
    with torch.device("meta"):
        module = case.build()
    assert all(tensor.is_meta for tensor in module.state_dict().values())
    module.to_empty(device=device)
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.detach().fill_(math.nan if tensor.is_floating_point() else -1)
    module.reset_parameters()

    fresh = case.build().to(device)
    for name, buffer in module.named_buffers():
        assert buffer.isfinite().all() and (buffer >= 0).all(), name
    for (name, ours), theirs in zip(module.named_parameters(), fresh.parameters(), strict=True):
        assert ours.isfinite().all() and ours.is_contiguous(), name
        if theirs.numel() > 1 and theirs.min() == theirs.max():
            assert torch.equal(ours, theirs), name
        elif theirs.numel() >= 100:
            assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.3), name
    output = module(*moved(case.inputs(module, 3), device), **case.keywords)
    assert all(x.isfinite().all() for x in tree_leaves(output))


@each_case()
def test_float64_is_kept_throughout(case, device):
    module, inputs = prepare(case, device)
    expected = module(*inputs, **case.keywords)
    output = module.double()(*moved(inputs, dtype=torch.float64), **case.keywords)
    assert_close(output, moved(expected, dtype=torch.float64), atol=1e-4, rtol=1e-4)


@each_case()
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_low_precision_runs_forward_and_backward(case, precision, device):
    module, inputs = prepare(case, device)
    expected = module(*inputs, **case.keywords)
    if precision == "bfloat16":
        module, inputs = module.bfloat16(), moved(inputs, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        output = module(*inputs, **case.keywords)
    for ours, exact in zip(tree_leaves(output), tree_leaves(expected), strict=True):
        assert ours.shape == exact.shape and ours.isfinite().all()
        # The median, because rounding may tip a categorical latent to another class.
        assert (ours - exact).abs().median() <= 0.1 * exact.abs().max()
    assert all(gradient.isfinite().all() for gradient in gradients(module, output))


def check_compiled(case, device, backend):
    module, inputs = prepare(case, device)
    torch.compiler.reset()
    expected = module(*inputs, **case.keywords)
    output = torch.compile(module, fullgraph=True, backend=backend)(*inputs, **case.keywords)
    assert_close(tree_leaves(output), tree_leaves(expected), atol=1e-4, rtol=1e-4)
    assert_close(gradients(module, output), gradients(module, expected), atol=1e-3, rtol=1e-3)


@each_case(tracing=True)
def test_compiles_without_graph_breaks(case, device):
    check_compiled(case, device, "eager")


@pytest.mark.slow
@each_case()
def test_compiles_its_backward_pass(case, device):
    check_compiled(case, device, "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [wn.WorldModel, wn.EnsembleMLP])
def test_compiles_to_native_code(kind, device):
    check_compiled(CASES[kind][-1], device, "inductor")


@each_case(tracing=True)
def test_exports_with_a_dynamic_batch(case, device):
    module, inputs = prepare(case, device)
    shapes = torch.export.ShapesCollection()
    for x in tree_leaves(inputs):
        shapes[x] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, inputs, case.keywords, dynamic_shapes=shapes).module()
    for rows in (1, 5):
        others = moved(case.inputs(module, rows), device)
        expected = module(*others, **case.keywords)
        assert_close(program(*others, **case.keywords), expected, atol=1e-4, rtol=1e-4)
