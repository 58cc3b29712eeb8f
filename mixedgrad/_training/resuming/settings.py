"""What decides the meaning of a run's saved values, though their shapes don't show it."""

from collections.abc import Mapping
from typing import Any

import keras
from keras.optimizers import Optimizer

from mixedgrad import _routes
from mixedgrad._tf import adapters
from mixedgrad._training.optimizer.loss_scale import LossScaleOptimizer
from mixedgrad._training.resuming import inventory


class MismatchError(ValueError):
    """A file that is whole, but of another model or optimizer."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(
            f"Resuming needs the model as it was saved. Received: {problem}. Nothing was loaded. "
            + (remedy or "Build, freeze, attach and compile the model as for the saved run.")
        )


def innermost(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def kind_of(optimizer: Optimizer) -> str:
    """All of the type that decides what its variables mean."""
    name = type(optimizer).__name__
    if isinstance(optimizer, LossScaleOptimizer):
        masters = "" if optimizer.master_weights else ", master_weights=False"
        return f"mixedgrad.LossScaleOptimizer({kind_of(optimizer.inner_optimizer)}{masters})"
    inner = getattr(optimizer, "inner_optimizer", None)
    return name if inner is None else f"Keras's {name}({kind_of(inner)})"


def slots_of(optimizer: Optimizer) -> str:
    """Its class, and the options that decide which slots it has, however it is wrapped."""
    inner = innermost(optimizer)
    flags = [
        name for name in ("amsgrad", "centered", "momentum", "use_ema") if vars(inner).get(name)
    ]
    steps = inner.gradient_accumulation_steps
    options = [*flags, *[f"gradient_accumulation_steps={steps}"] * bool(steps)]
    return f"{type(inner).__name__}({', '.join(options)})"


def lora_of(layer: keras.Layer) -> dict[str, float] | None:
    if not adapters.has_lora(layer):
        return None
    return {"rank": int(layer.lora_rank), "lora_alpha": float(layer.lora_alpha)}


def of(model: keras.Model) -> dict[str, Any]:
    layers = _routes.to_layers(model).items()
    return {
        "adapters": {_routes.as_text(r): lora_of(each) for each, r in layers if lora_of(each)},
        "slots": {key: slots_of(each) for key, each in inventory.optimizers_of(model).items()},
    }


def require_same(saved: Mapping[str, Any], model: keras.Model) -> None:
    own = of(model)
    for key in sorted(saved["adapters"].keys() | own["adapters"].keys()):
        theirs, ours = (each["adapters"].get(key, "none") for each in (saved, own))
        if theirs != ours:
            raise MismatchError(f"a file whose LoRA at {key} is {theirs}, and a model with {ours}")
    for key in saved["slots"].keys() & own["slots"].keys():
        theirs, ours = saved["slots"][key], own["slots"][key]
        if theirs != ours:
            raise MismatchError(f"a file of {theirs}, and a model with other options: {ours}")
