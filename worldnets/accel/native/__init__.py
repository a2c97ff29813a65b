"""C++ kernels for the CPU at hand. `calls` is the only way in."""

from worldnets.accel.native.build import library
from worldnets.accel.native.calls import Call, bind, call, lanes, multiplies_bfloat16, panel_shape

__all__ = ["Call", "bind", "call", "lanes", "library", "multiplies_bfloat16", "panel_shape"]
