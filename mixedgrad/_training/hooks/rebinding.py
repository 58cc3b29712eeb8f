"""Making the name `tf.GradientTape` mean ours, for code that calls it by name."""

import contextlib
import functools
from typing import Any

from mixedgrad._scoped import Switch
from mixedgrad._tape.gradient_tape import GradientTape
from mixedgrad._tf import runtime
from mixedgrad._tf.patches import Patch, held


@functools.cache
def _chooser(stock: type) -> type:
    class AnyTape(type):
        def __subclasscheck__(cls, other: type) -> bool:
            if cls is ChosenTape:
                return issubclass(other, runtime.StockTape)
            return super().__subclasscheck__(other)

        def __instancecheck__(cls, instance: Any) -> bool:
            return issubclass(type(instance), cls)

    class ChosenTape(GradientTape, metaclass=AnyTape):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not ChosenTape:  # A user's subclass.
                return super().__new__(cls)
            return (GradientTape if OUR_TAPE else stock)(*args, **kwargs)

    return ChosenTape


def _rebound() -> contextlib.ExitStack:
    modules = runtime.modules_that_export_the_tape()
    return held(*(Patch(module, "GradientTape", _chooser) for module in modules))


OUR_TAPE = Switch(_rebound)
