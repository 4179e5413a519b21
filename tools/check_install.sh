#!/usr/bin/env bash
# Installs the committed tree as users do, each way into a fresh environment outside the checkout.
# Usage: tools/check_install.sh [sdist] [wheel] [git] [no-compiler] [broken-source] [read-only-home]
# Only by name: old-cpu (needs qemu-user on x86-64) and torch-upgrade (installs gigabytes).
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$PWD python=${PYTHON:-python3}
work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT
unset PYTHONPATH KSTGP_FAST_BUILD_SETS
git clone --quiet "$repository" "$work/source"
cd "$work"

fresh() {
  rm -rf env && "$python" -m venv env
}

install() {
  env/bin/pip install --quiet --no-compile --constraint source/requirements-dev.txt "$@"
}

expect() {
  grep -E "$1" output || { cat output && echo "FAILED: no line matches: $1" && exit 1; }
}

demo_runs_on_the_kernels() {
  env/bin/kstgp-fast demo > output 2>&1
  expect "SIMD kernels"
  env/bin/kstgp-fast info
  ls env/lib/*/site-packages/kstgp_fast/{py.typed,_native.pyi} > /dev/null
}

install_wheel() {
  if [ ! -d wheels ]; then  # These are the steps of the cibuildwheel recipe in pyproject.toml.
    KSTGP_FAST_CUDA=0 env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$sdist"
    "$python" -m venv repair && repair/bin/pip install --quiet auditwheel patchelf
    PATH=$work/repair/bin:$PATH auditwheel repair --exclude libgomp.so.1 --wheel-dir wheels dist/*.whl
  fi
  install "$(echo wheels/*.whl)$1"
}

fresh
install build
env/bin/python -m build --sdist --outdir dist source > /dev/null
sdist=$(echo "$work"/dist/*.tar.gz)
[ $# -gt 0 ] || set -- sdist wheel git no-compiler broken-source read-only-home
for way in "$@"; do
  echo "== $way"
  fresh
  case $way in
    sdist)
      install "${sdist}[explain]"
      demo_runs_on_the_kernels
      ;;
    wheel)
      install_wheel "[explain]"
      mkdir -p only && ln -sf "$(command -v grep)" "$(command -v ls)" "$(command -v cat)" only
      PATH=$work/only demo_runs_on_the_kernels  # No compiler can be found.
      ;;
    git)  # Also as on a machine without nvcc.
      CUDACXX=/no/nvcc install "kstgp_fast[explain] @ git+file://localhost$work/source"
      demo_runs_on_the_kernels
      ;;
    no-compiler)
      CXX=/no/compiler install --no-cache-dir "$sdist"
      env/bin/kstgp-fast info > output
      expect "cpu: missing: the extension was not built"
      expect "reference: .*self-check passed"
      ;;
    broken-source)
      cp -r source broken && echo "#error planted" >> broken/csrc/args.h
      if install --no-deps ./broken > output 2>&1; then echo "FAILED: it built" && exit 1; fi
      expect "error: #error planted" > /dev/null
      ;;
    read-only-home)
      install_wheel "[explain]"
      mkdir -m 555 home
      user=(env -u XDG_CACHE_HOME -u XDG_CONFIG_HOME HOME="$work/home")
      [ "$(id -u)" != 0 ] || user+=(setpriv --bounding-set=-dac_override)
      if "${user[@]}" touch home/file 2> /dev/null; then echo "FAILED: it is writable" && exit 1; fi
      "${user[@]}" env/bin/kstgp-fast demo > output 2>&1
      expect "SIMD kernels"
      ;;
    old-cpu)  # No AVX at all.
      install_wheel ""
      qemu-x86_64 -cpu Nehalem env/bin/python -X faulthandler -m kstgp_fast info > output
      expect "cpu: .*baseline.*self-check passed"
      ;;
    torch-upgrade)
      install_wheel "[explain]"
      env/bin/kstgp-fast info | grep torch > before
      env/bin/pip install --quiet --no-compile --upgrade torch
      if env/bin/kstgp-fast info | grep torch | cmp -s before; then echo "FAILED: no upgrade" && exit 1; fi
      demo_runs_on_the_kernels
      ;;
    *) echo "unknown way: $way" >&2 && exit 2 ;;
  esac
done
echo "passed: $*"
