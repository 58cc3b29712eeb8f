"""The Jacobian workloads in JAX and PyTorch, for tanh MLPs given as kernels and biases."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Calls = dict[str, Callable[[], Any]]


def forward(weights: Sequence[Any], x: Any, tanh: Callable[[Any], Any]) -> Any:
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = tanh(x @ kernel + bias)
    return x @ weights[-2] + weights[-1]


def jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    import jax

    compiled, placed = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*placed))


def on_jax_runtime(stablehlo: str, *arguments: np.ndarray) -> Callable[[], Any]:
    import jax
    from jax.extend import backend

    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    program = backend.get_backend().compile_and_load(stablehlo, jax.devices(), options)
    placed = jax.device_put(list(arguments))
    return lambda: jax.block_until_ready(program.execute(placed))


def jax_calls(weights: Sequence[np.ndarray], x: np.ndarray, y: np.ndarray | None) -> Calls:
    import jax

    def model(weights: Any, x: Any) -> Any:
        return forward(weights, x, jax.numpy.tanh)

    def loss(weights: Any, x: Any, y: Any) -> Any:
        return -jax.nn.log_softmax(model(weights, x))[y]

    if y is None:
        modes = {"JAX reverse": jax.jacrev, "JAX forward": jax.jacfwd}
        functions = {name: jax.vmap(mode(model, 1), (None, 0)) for name, mode in modes.items()}
    else:
        functions = {"JAX": jax.vmap(jax.grad(loss), (None, 0, 0))}
    arguments = [list(weights), x] + ([] if y is None else [y])
    return {name: jitted(function, *arguments) for name, function in functions.items()}


def _torch(weights: Sequence[np.ndarray], x: np.ndarray, y: np.ndarray | None) -> Calls:
    import torch
    from torch import func

    def model(weights: Any, x: Any) -> Any:
        return forward(weights, x, torch.tanh)

    def loss(weights: Any, x: Any, y: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(weights, x), y)

    if y is None:
        mode = func.jacfwd if x.shape[1] < len(weights[-1]) else func.jacrev
        function = func.vmap(mode(model, 1), (None, 0))
    else:
        function = func.vmap(func.grad(loss), (None, 0, 0))
    arguments = [
        list(map(torch.tensor, weights)),
        *(torch.tensor(a) for a in (x, y) if a is not None),
    ]
    return {"PyTorch": lambda: function(*arguments)}


def calls(weights: Sequence[np.ndarray], x: np.ndarray, y: np.ndarray | None = None) -> Calls:
    """Each installed peer's batch Jacobian or, given labels, its per-example gradients."""
    found: Calls = {}
    for module, make in (("jax", jax_calls), ("torch", _torch)):
        if importlib.util.find_spec(module):
            found |= make(weights, x, y)
    return found
