#!/usr/bin/env bash
# Installs the committed tree as users do, each way into a fresh environment outside the checkout.
# Usage: tools/check_install.sh [sdist] [wheel] [git] [no-compiler] [broken-source]
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$PWD python=${PYTHON:-python3}
work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT
unset PYTHONPATH KSTGP_FAST_GENERIC512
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

fresh
install build
env/bin/python -m build --sdist --outdir dist source > /dev/null
sdist=$(echo "$work"/dist/*.tar.gz)
[ $# -gt 0 ] || set -- sdist wheel git no-compiler broken-source
for way in "$@"; do
  echo "== $way"
  fresh
  case $way in
    sdist)
      install "${sdist}[explain]"
      demo_runs_on_the_kernels
      ;;
    wheel)
      env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$sdist"
      CXX=/no/compiler install "$(echo dist/*.whl)[explain]"
      demo_runs_on_the_kernels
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
    *) echo "unknown way: $way" >&2 && exit 2 ;;
  esac
done
echo "passed: $*"
