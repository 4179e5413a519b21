"""The solve turns control points into curves, and takes their gradients back."""
