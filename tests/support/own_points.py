"""The layers with their own points and the fitted kernel, unless an option says otherwise.

Those have the most methods and kernels, which the default layers never reach.
"""

import functools

import kstgp_fast as kg

GPLinear, GPConv1d, GPConv2d, GPConv3d = (
    functools.partial(layer, tied=False, kernel="fitted")
    for layer in (kg.GPLinear, kg.GPConv1d, kg.GPConv2d, kg.GPConv3d)
)
GPActivation = functools.partial(kg.GPActivation, kernel="fitted")
