"""Runs to stop and resume: with LoRA, quantized and frozen layers, dropout and batch norm."""

import keras
import numpy as np
from keras import layers

import mixedgrad as mg
from tests.training.models import batches, compiled

DATA = batches(2)


def tuned(policy="mixed_bfloat16", *, lora=True, quantized=None, dropout=0.25, optimizer=None):
    """As from a pretrained model: the same frozen weights each time, and other adapters."""
    keras.config.set_dtype_policy(policy)
    fixed = lambda seed: keras.initializers.GlorotUniform(seed)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(64, "tanh", True, fixed(1), trainable=False, name="frozen"),
            layers.Dense(16, None, True, fixed(2), name="adapted"),
            layers.BatchNormalization(name="norm"),
            *[layers.Dropout(dropout, seed=3, name="dropout")] * bool(dropout),
            layers.Dense(10, None, True, fixed(3), name="logits"),
        ],
        name="tuned",
    )
    keras.config.set_dtype_policy("float32")
    if quantized:
        model.get_layer("adapted").quantize(quantized)
    if lora:
        model.get_layer("adapted").enable_lora(2)
    return mg.attach(compiled(model, optimizer))


def everything(model):
    variables = [*model.variables, *model.optimizer.variables]
    return [np.asarray(each.numpy(), "float64") for each in variables]
