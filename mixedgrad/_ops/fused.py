"""The nodes that the accelerator's path makes, each of which stands for several ops."""

from mixedgrad._rules import (
    curves,
    declared,
    norms,
)
from mixedgrad._rules.registry import register

register("Curve", pullback=curves.pull_back, scaled=curves.pull_back_scaled)
register("Norm", pullback=norms.pull_back, scaled=norms.pull_back_scaled)
register("Declared", pullback=declared.pull_back)
