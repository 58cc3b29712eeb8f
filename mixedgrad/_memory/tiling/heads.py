"""Which heads can't be sliced by their tokens, and so must be by their vocabulary."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from mixedgrad._passes.form import Instruction, Value
from mixedgrad._passes.sizes import Sizes
from mixedgrad._upstream import upstream

_REARRANGING = ("ConcatV2", "GatherV2", "Pad", "ReverseV2", "Slice", "Split", "StridedSlice")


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


def _is_stuck(logits: Value, large_copies: Collection[Value], sizes: Sizes) -> bool:
    def earlier(value: Value) -> Iterable[Value]:
        inputs = value.maker.inputs if value.maker.terms is None else ()
        return (
            x
            for x in inputs
            if x.is_sized and x.dims and 8 * sizes.elements(x) >= sizes.elements(logits)
        )

    for value in upstream([logits], earlier):
        op = value.maker
        if op.terms is not None and any(x in large_copies for x in op.inputs):
            return True
        changed = (x.dims[:-1] != value.dims[:-1] for x in earlier(value))  # type: ignore[index]
        if op.type.startswith(_REARRANGING) and (
            op.type.startswith(("Gather", "Reverse")) or any(changed)
        ):
            return any(x.dims[-1] == value.dims[-1] for x in earlier(value))  # type: ignore[index]
    return False


def stuck_among(
    ops: Iterable[Instruction], large_copies: Collection[Value], sizes: Sizes, least_bytes: float
) -> Iterator[Instruction]:
    """The ops that read logits which come from a large copy of a weight, or were rearranged."""
    for op in ops:
        logits = op.inputs[0]
        is_large = logits.is_sized and sizes.bytes(logits) >= least_bytes
        has_copy = bool(large_copies) and logits.is_sized
        if (is_large or has_copy) and _is_stuck(logits, large_copies, sizes):
            yield op
