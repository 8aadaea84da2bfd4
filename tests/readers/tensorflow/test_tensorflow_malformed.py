"""Graphs that TensorFlow would never write."""

import pytest
from tensorflow_graphs import X, field, node

import tensorkiln

CASES = {
    "missing node 'gone'": X + node("y", "Add", "x", "gone"),
    "two nodes are named 'x'": X + X,
    "output 3 of node 'a'": X + node("a", "Neg", "x") + node("y", "Neg", "a:3"),
    r"node 'y' \(Add\).*too few": X + node("y", "Add", "x"),
    "lacks the function": X + node("y", "PartitionedCall", "x", f=field(10, field(1, "gone"))),
}


@pytest.mark.parametrize("message", CASES)
def test_is_refused(message):
    with pytest.raises(ValueError, match=message):
        tensorkiln.build(CASES[message])
