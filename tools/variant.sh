#!/usr/bin/env bash
# Builds a copy of the tree under build/NAME in another way, and runs the kernel tests on it.
# Usage: tools/variant.sh sanitize|clang|no-openmp [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
name=$1 && shift
python=${PYTHON:-$PWD/.venv/bin/python}
export KSTGP_FAST_CUDA=0
export KSTGP_FAST_BUILD_SETS=${RUNNABLE_SETS:-}  # `make` names those that this CPU runs.
routes="cpu-" run=()

case $name in
  sanitize)
    export LDFLAGS="-fsanitize=address,undefined,float-cast-overflow"
    export CXXFLAGS="$LDFLAGS -fno-sanitize-recover=all -O1 -g1 -fno-schedule-insns"
    routes="cpu- or cuda-on-host or operators_refuse or never_untie or per_sample"
    # Python is not instrumented, so the runtime must load first. It never frees at exit.
    preload="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
    run=(env LD_PRELOAD="$preload" ASAN_OPTIONS=detect_leaks=0)
    ;;
  clang) export CXX=${CXX:-clang++} ;;
  no-openmp) export KSTGP_FAST_OPENMP=0 ;;
  *) echo "unknown variant: $name" >&2 && exit 2 ;;
esac

mkdir -p "build/$name"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp -p --parents -t "build/$name"
cd "build/$name"
"$python" setup.py --quiet build_ext --inplace
export PYTHONPATH=$PWD
"${run[@]}" "$python" -m pytest -q --slow --capture=sys -k "$routes" "$@" \
  tests/backends/test_{bases,contract,features,hard_inputs}.py tests/backends/cpu \
  tests/ops/test_{features,robustness}.py \
  tests/nn/test_frozen.py
