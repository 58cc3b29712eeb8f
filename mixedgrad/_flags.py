"""Checking arguments that are true or false."""

from typing import Any


def require_flags(**flags: Any) -> None:
    """Any value with a truth will do, but for text: "false" would be true."""
    for name, flag in flags.items():
        if isinstance(flag, str | bytes):
            raise ValueError(f"`{name}` must be True or False. Received: {name}={flag!r}.")
