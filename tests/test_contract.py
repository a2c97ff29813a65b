"""What every public module promises. A new one fails here until `contract_cases.py` has it."""

import copy
import importlib
import io
import math
import pickle
import pkgutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import worldnets as wn
from tests.contract_cases import CASES
from tests.observations.samples import scramble


def each_case(tracing=False, only_quick=False):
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
            if (case.traced or not tracing) and not (only_quick and case.slow)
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


def arranged(tree, lead):
    """The first rows, with these leading dimensions."""
    return tree_map_only(
        torch.Tensor, lambda x: x[: math.prod(lead)].reshape((*lead, *x.shape[1:])), tree
    )


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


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
    return {kind for kind in exported if isinstance(kind, type) and issubclass(kind, nn.Module)} - {
        nn.Module,
        wn.Model,
        wn.agents.Agent,
    }  # these are only to subclass


def test_every_public_module_has_a_case():
    assert public_modules() == set(CASES)
    for kind, cases in CASES.items():
        assert cases and all(isinstance(case.build(), kind) for case in cases)


@each_case()
@torch.no_grad()
def test_leading_dimensions_only_arrange_the_rows(case, device):
    module, flat = prepare(case, device, (6,))
    whole = case.rows(module(*flat, **case.keywords))
    for lead in case.leads:
        output = case.rows(module(*arranged(flat, lead), **case.keywords))
        if case.pooled:
            expected = module(*arranged(flat, (math.prod(lead),)), **case.keywords)
        else:
            expected = arranged(whole, lead)
        assert_close(output, expected, atol=1e-4, rtol=1e-4)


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
    torchinfo = pytest.importorskip("torchinfo")
    module, inputs = prepare(case, device)
    total = sum(parameter.numel() for parameter in module.parameters())
    learnt = sum(parameter.numel() for parameter in trainable(module).values())
    tables = [wn.summary(module, *inputs), wn.summary(module)]
    if not isinstance(inputs[0], wn.objectives.Context):  # torchinfo takes no named tuple
        tables.append(torchinfo.summary(module, input_data=inputs, verbose=0))
    for table in tables:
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
        assert (buffer.isfinite() if buffer.is_floating_point() else buffer >= 0).all(), name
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
    assert_close(
        case.cast(output), moved(case.cast(expected), dtype=torch.float64), atol=1e-4, rtol=1e-4
    )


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


@each_case(tracing=True, only_quick=True)  # the next test does this and more, for the others too
def test_compiles_without_graph_breaks(case, device):
    check_compiled(case, device, "eager")


@pytest.mark.slow
@each_case(tracing=True)
def test_compiles_its_backward_pass(case, device):
    check_compiled(case, device, "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [pytest.param(wn.WorldModel, marks=pytest.mark.lengthy), wn.EnsembleMLP]
)
def test_compiles_to_native_code(kind, device):
    check_compiled(CASES[kind][-1], device, "inductor")


@each_case(tracing=True)
def test_exports_with_a_dynamic_batch(case, device):
    module, inputs = prepare(case, device)
    shapes = torch.export.ShapesCollection()
    for x in tensors(inputs) if case.any_batch else ():
        shapes[x] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, inputs, case.keywords, dynamic_shapes=shapes).module()
    for rows in (1, 5) if case.any_batch else (3,):
        others = moved(case.inputs(module, rows), device)
        expected = module(*others, **case.keywords)
        assert_close(program(*others, **case.keywords), expected, atol=1e-4, rtol=1e-4)
