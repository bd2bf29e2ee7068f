import copy

from hypothesis import strategies as st

JUNK = st.sampled_from([
    None, True, 0, -1, 7, 10**30, 0.5, float("nan"), "", "x", "1", "../x", "\ud800",
    [], [1], [[]], {}, {"a": 1},
])  # fmt: skip


@st.composite
def mutated(draw, original):
    """A copy of a JSON value with one part, at any depth, replaced or removed."""
    content = node = copy.deepcopy(original)
    while True:
        key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and draw(st.integers(0, 5))):
            break
        node = node[key]
    if draw(st.booleans()):
        del node[key]
    else:
        node[key] = draw(JUNK)
    return content
