"""Puts a framework's tool under the guard. Each framework's module has `guarded`, `pending` and `answer`."""

from tallystick.hooks.call import Effect

__all__ = ["Effect"]
