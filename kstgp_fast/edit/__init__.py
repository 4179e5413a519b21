"""Edits of a model in place: refine, move_points, prune and swap."""
