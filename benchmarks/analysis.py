"""What it costs to predict a cell whose code calls itself in many ways, in a real kernel."""

from benchmarks.cells import seconds
from benchmarks.common import heading, row

RECURSIVE = """
def flatten(tree, into):
    if isinstance(tree, dict):
        return [flatten(key, into) + flatten(value, [into]) for key, value in tree.items()]
    if isinstance(tree, list):
        return flatten(tree[0], into) + flatten(tree[1:], (into, tree)) if tree else []
    return [(tree, len(into))]
"""
OPERATORS = "add sub mul truediv floordiv mod pow and or xor".split()
METHOD = """
    def {name}(self, other):
        if self.depth:
            left = (self.left + other) * (other - self.right) / (self.left ** other | other)
            return self.{next}(left).{other}(Term(self, left))
        return Term(self, other)
"""
TERM = """
class Term:
    def __init__(self, left=None, right=None, depth=0):
        self.left, self.right, self.depth = left, right, depth
"""


def term(count):
    """A class with so many methods, the first twenty of them operators, that call one another."""
    names = [f"__{side}{name}__" for name in OPERATORS for side in ("", "r")]
    names += [f"method_{n}" for n in range(count - len(names))]
    return TERM + "".join(
        METHOD.format(name=name, next=names[(n + 1) % count], other=names[(7 * n + 3) % count])
        for n, name in enumerate(names)
    )


def cost(definition, call):
    ready = ["%%task warm\nwarm = 1", "warm", definition]
    cells = [f"%%task user\nvalue = {call}", "value is None"]
    return min(seconds(cells, warm_up=ready) for _ in range(3))


def main():
    heading("Analysis: a task cell, predicted, run and stored")
    call = "flatten({'a': [1, {'b': 2}]}, [])"
    ours, bare = (
        min(seconds([call], plain=plain, warm_up=[RECURSIVE, "1"]) for _ in range(3))
        for plain in (False, True)
    )
    helper = cost(RECURSIVE, call)
    row("added to a plain cell with recursion", ours - bare, "the limit", 0.005, within=1)
    row("calls a recursive helper", helper, "the limit", 0.05, within=1)
    small, large, larger = (cost(term(n), "(Term() + 1) * Term()") for n in (20, 200, 2000))
    row("uses a class of 20 operators", small, "the limit", 0.05, within=1)
    row("the same with 2,000 methods", larger, "200 methods", large, within=12)


if __name__ == "__main__":
    main()
