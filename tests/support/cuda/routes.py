import functools

import torch

import kstgp_fast as kg
from kstgp_fast.backends import why_missing

from . import host


def routes(Route):
    on_gpu = functools.partial(kg.use_backend, "cuda")
    return [
        Route("cuda-on-host", functools.partial(host.without_table_warning, host.activate)),
        Route(
            "cuda-gpu",
            functools.partial(host.without_table_warning, on_gpu),
            device="cuda",
            missing=why_missing("cuda", torch.device("cuda")),
        ),
    ]
