"""Every fast path. Importing this registers each as the twin of a function marked `has_twin`."""

from worldnets.accel import acting, cnn, dynamics, mlp, two_hot  # noqa: F401
