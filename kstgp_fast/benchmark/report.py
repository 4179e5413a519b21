"""Collects measured cases into a report, which is printed as it grows and also has JSON."""

import dataclasses
import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from ..backends import backend_for
from . import timing
from .cases import Case
from .measure import measure
from .table import HEADER, table_line


def _machine(device: torch.device) -> str:
    name = platform.processor() or platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        name = next(iter(re.findall(r"model name\s*: (.*)", cpuinfo.read_text())), name)
    return f"{name}; {backend_for(device).describe()}; torch {torch.__version__}"


class Report:
    def __init__(self, device: torch.device) -> None:
        torch.set_num_threads(1)
        self.device, self.machine = device, _machine(device)
        self.peak = timing.multiply_add_peak(device)
        self.entries: list[dict[str, Any]] = []
        print(self.machine)
        print(f"peak: {self.peak / 1e9:.0f} G multiply-adds a second (on a CPU, per thread)")
        print("Shapes are rows x inputs x outputs, and inputs are N(0, 1) unless noted.")
        print("A step is forward + backward. vs peer: its speed over the fastest peer's.")

    def add(self, suite: str, case: Case, rounds: int) -> None:
        print(f"\n{suite}: {case.label}", flush=True)
        results = measure(case, self.device, rounds)
        print(HEADER, *map(table_line, results), sep="\n", flush=True)
        rows = [dataclasses.asdict(result) for result in results]
        self.entries.append({"suite": suite, "label": case.label, "results": rows})

    def as_json(self) -> str:
        document = {
            "machine": self.machine,
            "multiply_adds_per_second": self.peak,
            "cases": self.entries,
        }
        rounded = json.loads(json.dumps(document), parse_float=lambda s: float(f"{float(s):.4g}"))
        return json.dumps(rounded, indent=1)
