import inspect

import keras
import numpy as np
import pytest

from tests.training.layer_table import FLOAT32_ONLY, USES, WITHOUT_A_GRADIENT, WITHOUT_XLA
from tests.training.one_step import LIMITS, gradients_of_one_step, worst_error

PARTS = 6  # Each is one model, with a branch for each layer.


class Branch(keras.Layer):
    """A layer behind trainable inputs, whose gradients are the layer's by its inputs."""

    def __init__(self, use, policy):
        super().__init__(dtype=policy)
        keras.config.set_dtype_policy(
            "float32" if policy in FLOAT32_ONLY.get(use.name, ()) else policy
        )
        self.listed, self.layer = use.listed, use.build()
        self.inner = [  # So that Keras tracks a layer that a function holds.
            c.cell_contents
            for c in getattr(self.layer, "__closure__", None) or ()
            if isinstance(c.cell_contents, keras.Layer)
        ]
        initial = keras.initializers.RandomUniform(0.125, 1)
        self.given = [
            self.add_weight((4, *shape), initial.from_config(initial.get_config()))
            for shape in use.shapes
        ]

    def call(self, x, training=False):
        inputs = [keras.ops.cast(each, x.dtype) for each in self.given]
        result = self.layer(inputs) if self.listed else self.layer(*inputs)
        # Some layers end the path on purpose. This leaves them a gradient to compare.
        bypass = keras.ops.cast(keras.ops.mean(inputs[0]), "float32")
        return keras.ops.reshape(keras.ops.cast(result, "float32"), (4, -1)) + bypass


def errors(uses, policy, jit_compile):
    x, branches = keras.Input((1,), batch_size=4), [Branch(use, policy) for use in uses]
    keras.config.set_dtype_policy(policy)
    model = keras.Model(x, keras.ops.concatenate([branch(x) for branch in branches], 1))
    stock, ours = gradients_of_one_step(model, np.zeros((4, 1)), jit_compile=jit_compile)
    return {
        use.name: worst_error(branch.trainable_weights, stock, ours)
        for use, branch in zip(uses, branches, strict=True)
    }


def test_the_table_has_every_built_in_layer():
    classes = {c for c in vars(keras.layers).values() if inspect.isclass(c)}
    known = [*WITHOUT_A_GRADIENT, *(use.name for use in USES)]
    listed = {getattr(keras.layers, name, None) for name in known}
    assert {each for each in classes if issubclass(each, keras.Layer)} <= listed


@pytest.mark.cells
@pytest.mark.parametrize("part", [*range(PARTS), "without XLA"])
@pytest.mark.parametrize("policy", LIMITS)
def test_a_step_matches_stock(policy, part):
    compiled = part != "without XLA"
    uses = [use for use in USES if (use.name not in WITHOUT_XLA) == compiled]
    found = errors(uses[part::PARTS] if compiled else uses, policy, compiled)
    assert {name: error for name, error in found.items() if not error < LIMITS[policy]} == {}
