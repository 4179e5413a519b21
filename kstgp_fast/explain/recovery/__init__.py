"""Finds short formulas for data and for curves. It imports SciPy, so it loads on first use.

`search` is the outline. Its starts come from `direct` and from `networks`, whose curves `naming`
matches with `forms`, and `growth` extends them. Every candidate is a `tree`, whose constants go
through `refit` and `rounding`. `selection` ranks the best, and `verdict` says if it is found.
"""
