"""What to tell the user to do."""

import math

from mixedgrad._stabilize.stabilize import Float32FailsError, NoCureError, Plan

# Rounding gives ordinary models a few percent in bfloat16, mostly from ReLUs that flip.
_TOO_INEXACT = 0.25
# `stabilize` holds float16's outputs to 2%, and bfloat16 rounds 8 times as coarsely.
_TOO_INEXACT_OUTPUTS = 0.16


def judge(dtype: str, repair: Plan | NoCureError, error: float, norm: float) -> tuple[str, str]:
    """The verdict and its reason, given the gradient's error after any repair and its true norm."""
    if isinstance(repair, Float32FailsError):
        return "not safe", repair.cause
    if isinstance(repair, NoCureError):
        return "use bfloat16", repair.cause
    if not math.isfinite(norm):
        return "not safe", (
            "A gradient is inf or NaN in float32 too. Look for a log, root or division at 0 "
            "(GradientTape(check_numerics=True) names the op)."
        )
    if not math.isfinite(error):
        verdict = "use bfloat16" if dtype == "float16" else "not safe"
        return verdict, f"A gradient is inf or NaN in {dtype}, though the forward pass is in range."
    if dtype == "bfloat16" and repair.error > _TOO_INEXACT_OUTPUTS:
        return "not safe", (
            f"Rounding to {dtype} changes the outputs by {repair.error:.0%}. Give the layers that "
            "subtract large numbers, such as Normalization, dtype='float32'."
        )
    if error > _TOO_INEXACT:
        return "not safe", (
            f"Rounding to {dtype} changes the gradient by {error:.0%}. Give the layers with the "
            "highest floor dtype='float32'."
        )
    exactness = (
        f"the outputs differ from float32's by {repair.error:.2%}, and the gradient by {error:.2%}"
    )
    if not repair.layers:
        return "safe", f"The forward pass is in range on this batch: {exactness}."
    count = len(repair.layers)
    cost = (
        f"mixedgrad.stabilize would move {count} layer{'s' * (count > 1)} to float32, and leave "
        f"{repair.half_share:.0%} of the products' operations in float16. Then {exactness}."
    )
    # A single layer with all of a small model's products says nothing about speed.
    is_mostly_moved = repair.half_share < repair.half_share_before / 2 and count > 3
    return "use bfloat16" if is_mostly_moved else "safe after stabilize", cost
