# shellcheck shell=bash
# Sourced by the scripts in this folder. Installs what their tests need.
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/lib/setup.sh"

if [[ ! -x build/bin/quantd || ! -x build/bin/quantctl ]]; then
  echo "Run scripts/build first." >&2
  exit 1
fi

# need_programs NAME PACKAGE...: puts conda-forge's packages first on the PATH. Their folder is made
# anew when the list changes.
need_programs() {
  local prefix=$cache/$1 packages=("${@:2}")
  if ! cmp -s <(echo "${packages[*]}") "$prefix/packages.txt"; then
    if ! command -v micromamba >/dev/null; then
      echo "Install micromamba, which fetches ${packages[*]} from conda-forge, and try again." >&2
      return 1
    fi
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "${packages[@]}"
    echo "${packages[*]}" >"$prefix/packages.txt"
  fi
  PATH=$prefix/bin:$PATH
}

# Debian 12's kustomize and compose are too old for these files. Neither tool needs a cluster or an
# engine for what is asked of it here.
need_programs deploy-tools kustomize=5 docker-compose=5
need_packages haproxy openssl postgresql
need_python deploy
