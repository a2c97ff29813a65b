"""Kernels, the tracer and the layers' fast paths, which importing this registers as twins."""

from worldnets.accel import cnn, mlp, two_hot, unet  # noqa: F401
