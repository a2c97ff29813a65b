"""A traced step, put in order for a whole sequence."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from worldnets.accel.kernels import Kernel
from worldnets.accel.trace import Node

# Values live in numbered slots. The first are the two states and the action.
STATES, ACTION = (0, 1), 2

Policy = Callable[[Tensor, Tensor], Tensor]  # from both states to the action's code


class Op(NamedTuple):
    kernel: Kernel
    inputs: tuple[int | None, ...]
    out: int

    @property
    def slots(self) -> list[int]:
        """The inputs that are present."""
        return [slot for slot in self.inputs if slot is not None]


class Step(NamedTuple):
    """The operations of one step. The first outputs are the next states."""

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]

    def run(self, given: Mapping[int, Tensor], natively: bool) -> list[Tensor]:
        values = dict(given)
        for op in self.ops:
            inputs = [None if slot is None else values[slot] for slot in op.inputs]
            values[op.out] = op.kernel(natively, *inputs)
        results = [values[slot] for slot in self.outputs]
        return [results[i].to(given[i].dtype) for i in STATES] + results[len(STATES) :]


class Program(NamedTuple):
    """A step with its data, by slot."""

    step: Step
    length: int
    widths: dict[int, int]  # of all but the fixed slots
    fixed: dict[int, Tensor]  # the weights
    sequences: dict[int, Tensor]  # (T, N, width)
    rounds: bool = False  # whether native products are in bfloat16


def assemble(inputs: Sequence[Node], outputs: Sequence[Node], length: int) -> Program:
    """Number what `outputs` depend on. `inputs` are the two states and the action."""
    slots = {node: slot for slot, node in enumerate(inputs)}
    fixed: dict[int, Tensor] = {}
    ops, sequences = [], {}

    def slot_of(x: Node | Tensor) -> int:
        if isinstance(x, Node):
            return slots.setdefault(x, len(slots) + len(fixed))
        fixed[slot := len(slots) + len(fixed)] = x  # one for each use, so tied weights add up
        return slot

    for node in _in_order(outputs):
        if node.values is not None:
            sequences[slot_of(node)] = node.values
        if node.kernel is not None:
            sources = tuple(None if x is None else slot_of(x) for x in node.inputs)
            ops.append(Op(node.kernel, sources, slot_of(node)))
    step = Step(tuple(ops), tuple(map(slot_of, outputs)))
    return Program(step, length, {slot: x.width for x, slot in slots.items()}, fixed, sequences)


def _in_order(outputs: Sequence[Node]) -> list[Node]:
    """Every node that `outputs` depend on, each after its inputs."""
    found: dict[Node, None] = {}
    waiting = [(node, False) for node in outputs]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            waiting += [(node, True), *((x, False) for x in node.inputs if isinstance(x, Node))]
    return list(found)
