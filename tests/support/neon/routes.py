import os

from . import remote


def routes(Route):
    wanted = os.environ.get("KSTGP_FAST_NEON") == "1"
    missing = None if wanted else "`make test-neon` runs the NEON build under qemu-user"
    return [Route("cpu-neon", remote.activate, missing=missing)]
