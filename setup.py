"""Builds kstgp_fast._native, and kstgp_fast._cuda wherever nvcc works. native_build/ has the rules.

KSTGP_FAST_CUDA=0 leaves the CUDA kernels out, and =1 fails where they cannot be built.
KSTGP_FAST_OPENMP=0 leaves threads out.
KSTGP_FAST_BUILD_SETS lists the CPU's instruction sets, by default "baseline avx2 avx512" on x86.
CXX, CXXFLAGS, LDFLAGS, MAX_JOBS, CUDACXX, CUDA_HOME and TORCH_CUDA_ARCH_LIST are obeyed.
"""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from native_build import cpu, cuda, steps

NATIVE, CUDA = "kstgp_fast._native", "kstgp_fast._cuda"
RULES = {NATIVE: cpu.module, CUDA: cuda.module}


class NativeBuild(build_ext):
    def run(self) -> None:
        # A missing compiler leaves a slower backend; an error in a working one is fatal.
        switch = os.environ.get("KSTGP_FAST_CUDA", "")
        if switch not in ("", "0", "1"):
            raise ValueError(f"KSTGP_FAST_CUDA must be 0, 1 or unset; got {switch!r}")
        if cause := steps.why_not_buildable():
            left_out = [NATIVE, CUDA]
        else:
            cause = "KSTGP_FAST_CUDA is 0" if switch == "0" else cuda.why_not_buildable()
            left_out = [CUDA] if cause else []
        if cause and switch == "1":
            raise RuntimeError(f"KSTGP_FAST_CUDA is 1, but the kernels cannot be built: {cause}")
        if cause:
            self.warn(f"building without {' and '.join(left_out)}: {cause}")
        for name in left_out:  # An earlier build's copy would not match the sources.
            Path(self.get_ext_fullpath(name)).unlink(missing_ok=True)
        self.extensions = [ext for ext in self.extensions if ext.name not in left_out]
        super().run()

    def build_extension(self, ext: Extension) -> None:
        library = steps.build(RULES[ext.name](), ext.name.rpartition("._")[2])
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # Writing over it would crash a process that has it loaded.
        shutil.copy(library, target)


setup(ext_modules=[Extension(name, []) for name in RULES], cmdclass={"build_ext": NativeBuild})
