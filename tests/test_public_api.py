"""Pins the public names and signatures, and the direction of imports.

After adding to the API, run `python -m tests.test_public_api`. A released line may only gain
optional arguments; it is never removed.
"""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import worldnets as wn

PINNED = Path(__file__).parent / "fixtures" / "public_api.txt"
COMPAT = [f"worldnets.compat.{name}" for name in ("baselines", "her", "sb3", "trpo", "xuance")]
# Each may import only from those before it.
LAYERS = """_version _files _tree _private _twins _tensors spaces functional init distributions
layers observations dynamics objectives presets output world_model dreamer4 inspection training
data replay evaluation agents accel fast io rssm heads actor_critic kernels __init__ compat"""


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("worldnets")


def signature(function):
    """Without annotations, whose text depends on Python's version."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and hasattr(default, "__name__"):
            default = default.__name__
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def describe(name, value, seen):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member), seen)
    elif not (inspect.isclass(value) or inspect.isfunction(value)) or not is_ours(value):
        yield name
    elif seen is not None and seen.setdefault(value, name) != name:
        yield f"{name} = {seen[value]}"
    elif inspect.isfunction(value):
        yield name + signature(value)
    else:
        yield name + (
            signature(value) if is_ours(value.__init__) or hasattr(value, "_fields") else ""
        )
        members = {key for kind in value.__mro__ if is_ours(kind) for key in vars(kind)}
        for key in sorted(key for key in members if not key.startswith("_")):
            member = getattr(value, key)
            is_method = inspect.isroutine(member) and is_ours(member)
            yield f"{name}.{key}" + (signature(member) if is_method else "")


def public_api(aliases=False):
    """With `aliases`, a second name of one thing is described in full too."""
    seen = None if aliases else {}
    modules = [wn, *map(importlib.import_module, COMPAT)]
    return [line for module in modules for line in describe(module.__name__, module, seen)]


def test_public_names_and_signatures():
    assert public_api() == PINNED.read_text().splitlines()


def test_imports_run_one_way():
    root, order = Path(wn.__file__).parent, LAYERS.split()
    for path in root.rglob("*.py"):
        own = order.index(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("worldnets"):
                for alias in node.names:
                    target = [*node.module.split("."), alias.name][1]
                    assert order.index(target if target in order else "__init__") <= own, path
                    assert target != "accel" or order[own] in ("accel", "fast", "__init__"), path


def test_importing_loads_no_extra_and_changes_no_setting():
    code = """
import sys, torch
def settings(): return torch.get_num_threads(), torch.get_rng_state().tolist()
before = settings()
import worldnets
extras = {"gymnasium", "yaml", "onnx", "matplotlib", "sheeprl", "mpi4py", "torch._inductor"}
print(extras & set(sys.modules), settings() == before)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "set() True", result.stderr


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
