import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

from worldnets._base import trees
from worldnets.spaces import Schema, Vector

TREES = st.recursive(
    st.integers(),
    lambda inner: st.lists(inner).map(tuple) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=10,
)


@given(TREES)
def test_the_walk_agrees_with_torchs_own(tree):
    assert trees.map_leaves(lambda _, x: -x, tree) == _pytree.tree_map(lambda x: -x, tree)
    assert trees.leaves(tree) == [
        (tuple(step.idx if hasattr(step, "idx") else step.key for step in path), leaf)
        for path, leaf in _pytree.tree_leaves_with_path(tree)
    ]


def test_children_decide_where_the_walk_stops():
    def children(path, node):
        return None if trees.key(path) == "a/b" else trees.containers(path, node)

    found = trees.leaves({"a": {"b": (1, 2), "c": [3]}}, children)
    assert found == [(("a", "b"), (1, 2)), (("a", "c", 0), 3)]


def test_a_tree_that_holds_itself_is_refused():
    tree = {}
    tree["again"] = tree
    with pytest.raises(ValueError, match="again/again.* more than 64 levels"):
        trees.leaves(tree)


def test_a_walk_keeps_nothing_alive():
    gc.disable()
    try:
        leaf = weakref.ref(trees.leaves({"a": [torch.ones(1)]})[0][1])
        assert leaf() is None
    finally:
        gc.enable()


def test_it_compiles_into_one_graph():
    space = {"a": (Vector(1), {3: Vector(1)}), "b": {"c": Vector(1)}}
    schema = pickle.loads(pickle.dumps(Schema(space)))

    def run(value):
        by_key = {trees.key(path): x + 1 for path, x in trees.leaves(value)}
        return schema.flatten(schema.unflatten(by_key))

    found = torch.compile(run, fullgraph=True, backend="eager")(schema.example())
    assert found == dict.fromkeys(["a/0", "a/1/3", "b/c"], torch.ones(1))
