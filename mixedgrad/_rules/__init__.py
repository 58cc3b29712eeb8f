"""The registry of ops, and the parts that every feature's rules are made of.

Start at `Entry` in `registry.py`, and then read `op.py`, which is what a rule is given.
The names here are those that all of the folders above use.
"""

from mixedgrad._rules.node import Dropped, Node, Step
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import (
    Entry,
    Rerun,
    Rule,
    Saves,
    Takes,
    entry_for,
    has_effects,
    register,
    rule,
)
from mixedgrad._rules.walker import Adjoint, NoForwardModeError, Options, Pullback, Walker
