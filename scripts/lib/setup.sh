# shellcheck shell=bash
# Sourced by the scripts. Moves to the project's root, and installs what they ask for.
set -euo pipefail
script=$(realpath "$0")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# Python environments are large, so they are made once and shared by all checkouts.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/quantd
# Without bytecode, each process spends 20 seconds on compiling PyTorch and transformers.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$cache/bytecode

# Prints the comment at the head of the script, and exits.
usage() {
  sed -n '2,/^# shellcheck/{/^# shellcheck/d;s/^# \?//p}' "$script" >&2
  exit 2
}

# need_packages PACKAGE...: installs the Debian packages that are missing.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "Not a Debian system: assuming that it has the equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Run this as root, then try again: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_toolchain() {
  need_packages g++ cmake ninja-build ccache mold pkg-config \
    libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc libabsl-dev \
    libssl-dev libhwy-dev libtbb-dev libsqlite3-dev libre2-dev nlohmann-json3-dev libcli11-dev \
    rapidjson-dev libpq-dev prometheus-cpp-dev libmicrohttpd-dev libxxhash-dev \
    libgtest-dev libgmock-dev libboost-context-dev
}

# need_python NAME [PYTHON]: puts an environment with scripts/requirements/NAME.txt first on the
# PATH. It is made anew when that file changes, so that it holds nothing else.
need_python() {
  local requirements=scripts/requirements/$1.txt environment=$cache/$1 python=${2:-python3}
  [[ -z ${2:-} ]] || environment+=-$("$2" -c 'import sys; print(sys.implementation.cache_tag)')
  if ! cmp -s "$requirements" "$environment/requirements.txt"; then
    need_packages python3-venv ca-certificates
    echo "Installing Python packages into $environment" >&2
    "$python" -m venv --clear "$environment"
    "$environment/bin/pip" install --quiet --no-compile --no-deps --requirement "$requirements"
    cp "$requirements" "$environment/requirements.txt"
  fi
  PATH=$environment/bin:$PATH
}

# python_release VERSION: prints the path of such an interpreter, from conda-forge if need be.
python_release() {
  if "python$1" -c 'import ensurepip' 2>/dev/null; then
    command -v "python$1"
    return
  fi
  if [[ ! -x $cache/python$1/bin/python ]]; then
    if ! command -v micromamba >/dev/null; then
      echo "Install python$1 with its headers and venv, or else micromamba." >&2
      return 1
    fi
    micromamba create --quiet --yes --prefix "$cache/python$1" --channel conda-forge "python=$1" >&2
  fi
  echo "$cache/python$1/bin/python"
}

# build_folder PRESET
build_folder() {
  if [[ $1 == release ]]; then echo build; else echo "build/$1"; fi
}

# Builds the Python package and the programs, and makes them the ones in use.
need_quantd() {
  need_packages python3-dev
  need_python torch
  scripts/build release quantd quantctl _native >&2
  export PYTHONPATH=$PWD/client/python PATH=$PWD/build/bin:$PATH
}

# Sets LLAMA_CPP to the folder with its bin/ and lib/.
need_llama_cpp() {
  export LLAMA_CPP=$cache/ggml
  [[ ! -x $LLAMA_CPP/bin/llama-quantize ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, which fetches llama.cpp from conda-forge, and try again." >&2
    return 1
  fi
  micromamba create --quiet --yes --prefix "$LLAMA_CPP" --channel conda-forge 'llama.cpp=9222=cpu*' >&2
}

# beside_torch NAME: prints the interpreter of an environment that adds to the one with PyTorch, and
# may have other releases of some of its packages.
beside_torch() {
  local where='import site; print(site.getsitepackages()[0])' python=$cache/$1/bin/python
  set -e # A command substitution starts without it.
  (need_python torch) >&2
  (need_python "$1") >&2
  "$cache/torch/bin/python" -c "$where" >"$("$python" -c "$where")/torch.pth"
  echo "$python"
}

need_vllm() {
  VLLM_PYTHON=$(beside_torch vllm)
  export VLLM_PYTHON
}

need_aimet() {
  AIMET_PYTHON=$(beside_torch aimet)
  export AIMET_PYTHON
}
