# shellcheck shell=bash
# Helpers that the scripts share.

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

need_root() {
  ((EUID == 0)) || die "this needs root, to make namespaces, mounts and cgroups. Run: sudo -E env \"PATH=\$PATH\" $0"
}

# await SECONDS COMMAND...: polls until the command succeeds.
await() {
  local deadline=$((SECONDS + $1 * ${CRI_JANITOR_TEST_SLOW:-1}))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for: $*"
    sleep "$((2 * ${CRI_JANITOR_TEST_SLOW:-1}))e-1"
  done
}

# install_missing PROGRAM:PACKAGE...: installs the Debian package of each program that is not on the PATH.
install_missing() {
  local pair missing=()
  for pair; do type -P "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
  ((${#missing[@]})) || return 0
  type -P apt-get >/dev/null || die "install these packages, as Debian names them: ${missing[*]}"
  need_root
  echo "Installing ${missing[*]}" >&2
  # A broken third-party source fails the update but need not fail the install.
  apt-get -qq update >&2 || true
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
    "${missing[@]}" >/dev/null
}

need_cargo() {
  type -P cargo >/dev/null || die "cargo is not on the PATH. Install Rust; under sudo, run: sudo -E env \"PATH=\$PATH\" $0"
}

# `repo` is the checkout.
project_version() { sed -n 's/^version = "\(.*\)"$/\1/p' "${repo:?}/Cargo.toml"; }

# render FILE [NAME=VALUE]...: prints the file with each @NAME@ replaced.
render() {
  local text pair
  text=$(<"$1")
  for pair in "${@:2}"; do text=${text//"@${pair%%=*}@"/"${pair#*=}"}; done
  printf '%s\n' "$text"
}
