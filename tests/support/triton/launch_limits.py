"""What each GPU lets one launch ask for. Triton finds an excess only when it launches there."""

from typing import NamedTuple


class Resources(NamedTuple):
    shared_bytes: int
    tensor_memory_columns: int = 0
    threads: int = 1024
    registers: int = 65536  # of all a program's threads
    grid_x: int = 2**31 - 1
    grid_y: int = 65535
    grid_z: int = 65535


LIMITS = {
    "sm_80": Resources(99 * 1024),  # It has more, but sm_86 and sm_89 run its tiles with this.
    "sm_90": Resources(227 * 1024),
    "sm_100": Resources(227 * 1024, tensor_memory_columns=512),
    "sm_120": Resources(99 * 1024),
    "gfx942": Resources(64 * 1024, registers=131072),
}

PRODUCTS = {f"series_{name}_kernel" for name in ("forward", "input", "coefficient")}
RATIONAL_PRODUCTS = {f"rational_{name}_kernel" for name in ("forward", "input", "coefficient")}
TRANSFORMS = {"series_transform_kernel", "series_adjoint_kernel"}
ON_TENSOR_CORES = PRODUCTS | RATIONAL_PRODUCTS | TRANSFORMS
FEATURES = {f"features_{name}_kernel" for name in ("prepare", "forward", "backward", "finish")}
# Only the kernels on the tensor cores use tensor memory and much shared memory. To save time, the
# suite compiles those and the features alone for these targets; `compile-all` compiles all.
ONLY_PRODUCTS_ON = ("sm_100", "sm_120")


def excesses(records):
    """A line for each limit that one of ahead_of_time's compiled launches breaks."""
    return [
        f"{record['kernel']} needs {name} = {record['resources'][name]}, but {record['target']} "
        f"allows {limit}: {record['case']}"
        for record in records
        for name, limit in LIMITS[record["target"]]._asdict().items()
        if record["resources"][name] > limit
    ]
