"""Least squares for small networks: `fit`, its stages, and its Levenberg-Marquardt steps."""
