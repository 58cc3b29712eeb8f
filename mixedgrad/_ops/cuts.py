"""Ops through which no derivative passes, by their nature.

Any other op that lies between a source and a target needs a rule, or the walk raises.
"""

from mixedgrad._rules import Rerun, register, slicing

register(
    *("Ceil", "Floor", "FloorDiv", "Rint", "Round", "TruncateDiv"),
    cut="it is not differentiable. Give it a rule with tf.custom_gradient.",
    rerun=Rerun.NEVER,
    slicing=slicing.ELEMENTWISE,
)
register(
    "StopGradient",
    cut="stop_gradient makes its result a constant.",
    rerun=Rerun.VIEW,
    slicing=slicing.ELEMENTWISE,
)
for _name in ("ArgMax", "ArgMin"):
    register(
        _name,
        cut=f"{_name.lower()} gives an integer index, which has no gradient. "
        "Use the scores themselves, or a softmax of them.",
        slicing=slicing.ARGUMENT,
    )
register(
    *("OnesLike", "Rank", "Shape", "ShapeN", "Size", "VariableShape", "ZerosLike"),
    cut="only the shape is used, not the values.",
    shape_only=True,
    only_reads=True,
)
register(
    *("RandomPoissonV2", "SampleDistortedBoundingBoxV2", "StatelessRandomBinomial"),
    *("StatelessRandomPoisson", "StatelessSampleDistortedBoundingBox"),
    cut="it draws from a discrete set, so a small change of its inputs changes nothing.",
)
register(
    *(
        "AssignAddVariableOp",
        "AssignSubVariableOp",
        "AssignVariableOp",
        "ResourceStridedSliceAssign",
    ),
    *(f"ResourceScatter{name}" for name in ("Add", "Div", "Max", "Min", "Mul", "Sub", "Update")),
    *(f"ResourceScatterNd{name}" for name in ("Add", "Max", "Min", "Sub", "Update")),
    cut="a variable's assign stores the value but not how it was computed. "
    "Go on with the tensor itself, not with the variable.",
    assigns=True,
)
register("Assert", cut="it has no result.", only_reads=True)
