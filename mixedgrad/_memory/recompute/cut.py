"""The ops that are worth running again at a given price for memory, from a minimum cut."""

import numpy as np

from mixedgrad._memory.recompute.problem import Problem

_UNCUTTABLE = 2**30  # SciPy's capacities are 32-bit integers.


class Cuts:
    """Minimizes the recomputed ops' cost plus a price times the kept bytes.

    The network has a vertex for each op and for each tensor. An op on the source's side runs again,
    and cuts its edge to the sink. A tensor on that side is needed, and unless its op is there too,
    it is kept and cuts the edge between them.
    """

    def __init__(self, problem: Problem) -> None:
        self._ops = len(problem.cost)
        self._source = self._ops + len(problem.size)
        self._sink = self._source + 1
        eligible = [op for op, cost in enumerate(problem.cost) if cost is not None]
        self._costs = np.array([problem.cost[op] for op in eligible], float)
        self._sizes = np.array(problem.size, float)
        paid = [(op, self._sink) for op in eligible]
        paid += [
            (self._ops + tensor, self._sink if problem.cost[op] is None else op)
            for tensor, op in enumerate(problem.maker)
        ]
        read = [tensor for tensor, when in enumerate(problem.first_read) if when >= 0]
        forced = {(op, self._ops + tensor) for op in eligible for tensor in problem.inputs[op]}
        forced |= {(self._source, self._ops + tensor) for tensor in read}
        self._edges = np.array([*paid, *sorted(forced)], np.int32).reshape(-1, 2).T
        self._forced, self._keeping_all = len(forced), max(self._sizes[read].sum(), 1)

    def at(self, price: float) -> np.ndarray:
        """Whether each op runs again. At a higher price, those that do still do."""
        # Imported here, since it adds a tenth of a second and most programs never need it.
        from scipy.sparse import csgraph, csr_array

        shares = np.concatenate([self._costs / price, self._sizes]) / self._keeping_all
        capacities = np.ceil(np.minimum(shares / 2, 1) * _UNCUTTABLE)
        capacities = np.concatenate([capacities, np.full(self._forced, _UNCUTTABLE)])
        shape = (self._sink + 1,) * 2
        network = csr_array((capacities.astype(np.int32), tuple(self._edges)), shape)
        spare = network - csgraph.maximum_flow(network, self._source, self._sink).flow
        reached = csgraph.breadth_first_order(spare > 0, self._source, return_predecessors=False)
        again = np.zeros(self._ops, bool)
        again[reached[reached < self._ops]] = True
        return again
