"""A test that is marked `each_once` runs with each value of each parameter, not their product."""

import collections


def _values(item):
    return set(enumerate(item.callspec._idlist))


def _is_what_users_run(item):
    """Half precision and XLA, where a test has them."""
    texts = " ".join(item.callspec._idlist)
    is_compiled = any(item.callspec.params.get(name) is True for name in ("jit", "jit_compile"))
    return ("float16" in texts) + (is_compiled or "xla" in texts or "'jit_compile'" in texts)


def _covering(items):
    """Each next one has the most new values, and then the values that have run least."""
    uses, wanted = collections.Counter(), set().union(*map(_values, items))

    def worth(item):
        counts = [uses[each] for each in _values(item)]
        return counts.count(0), -sum(counts), _is_what_users_run(item)

    while not wanted <= uses.keys():
        yield (best := max(items, key=worth))
        uses.update(_values(best))


def thinned(items):
    marked = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("each_once"):
            marked[item.nodeid.split("[")[0]].append(item)
    kept = {item for group in marked.values() for item in _covering(group)}
    return [item for item in items if item in kept or not item.get_closest_marker("each_once")]
