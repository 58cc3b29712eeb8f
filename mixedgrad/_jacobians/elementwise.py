"""Ops whose every output element depends on the matching input elements alone."""

# For the fused gradient kernels, which don't broadcast: the position of the cotangent.
ACTIVATION_GRADIENTS = {
    **dict.fromkeys(("ReciprocalGrad", "RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad"), 1),
    **dict.fromkeys(("EluGrad", "LeakyReluGrad", "Relu6Grad", "ReluGrad", "SeluGrad"), 0),
    **dict.fromkeys(("SoftplusGrad", "SoftsignGrad"), 0),
}

BROADCASTING = frozenset(
    """Abs Acos Acosh Add AddV2 Asin Asinh Atan Atan2 Atanh Cast Cos Cosh Digamma DivNoNan Elu Erf
    Erfc Exp Expm1 Identity LeakyRelu Lgamma Log Log1p Maximum Minimum Mul MulNoNan Neg Pow RealDiv
    Reciprocal Relu Relu6 Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square
    SquaredDifference Sub Tan Tanh Xdivy Xlog1py Xlogy""".split()  # noqa: SIM905
)
