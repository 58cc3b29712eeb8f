"""Which heads can't be sliced by their tokens, and so must be by their vocabulary."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from mixedgrad._passes.form import Instruction, Value
from mixedgrad._passes.sizes import Sizes
from mixedgrad._upstream import upstream

_REARRANGING = ("ConcatV2", "GatherV2", "Pad", "ReverseV2", "Slice", "Split", "StridedSlice")
_PART = 8  # A tensor this many times smaller may still be one of those that are joined.


def weight_copies(ops: Sequence[Instruction]) -> set[Value]:
    """What is computed from variables alone, as a cast or a dequantized kernel is."""
    constants: set[Value] = set()
    from_weights: set[Value] = set()
    for op in ops:
        if op.type == "ReadVariableOp":
            from_weights.update(op.outputs)
        elif op.type != "Placeholder" and all(
            x in from_weights or x in constants for x in op.inputs
        ):
            (constants if from_weights.isdisjoint(op.inputs) else from_weights).update(op.outputs)
    return {value for value in from_weights if not value.is_given}


def _rearranges_rows(op: Instruction) -> bool:
    if not (op.type.startswith(_REARRANGING) and op.outputs[0].dims):
        return False
    *rows, columns = op.outputs[0].dims
    alike = [list(x.dims[:-1]) for x in op.inputs if x.dims and x.dims[-1] == columns]
    return any(each != rows or op.type in ("GatherV2", "ReverseV2") for each in alike)


def _is_stuck(logits: Value, large_copies: Collection[Value], sizes: Sizes) -> bool:
    def earlier(value: Value) -> Iterable[Value]:
        """Up to the product that gives them, and past no mask or label."""
        inputs = value.maker.inputs if value.maker.terms is None else ()
        return (x for x in inputs if _PART * sizes.elements(x) >= sizes.elements(logits))

    makers = [value.maker for value in upstream([logits], earlier)]
    kernels = (x for op in makers if op.terms is not None for x in op.inputs)
    return any(x in large_copies for x in kernels) or any(map(_rearranges_rows, makers))


def stuck_among(
    ops: Iterable[Instruction], large_copies: Collection[Value], sizes: Sizes, least_bytes: float
) -> Iterator[Instruction]:
    """The ops that read logits which come from a large copy of a weight, or were rearranged."""
    for op in ops:
        logits = op.inputs[0]
        is_at_stake = large_copies or sizes.bytes(logits) >= least_bytes
        if (
            is_at_stake
            and all(x.is_sized for x in op.inputs)
            and _is_stuck(logits, large_copies, sizes)
        ):
            yield op
