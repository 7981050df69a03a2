# Sourced by the scripts that build for other systems, whose argument is a folder for tools that outlive a run.

cache=${1:?usage: $0 CACHE_FOLDER}

# Installs Debian packages, unless all of them are there.
require_packages() {
    local sudo
    (($(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) == $#)) && return
    sudo=$( ((EUID == 0)) || echo sudo)
    $sudo apt-get update -qq
    $sudo apt-get install -qq --no-install-recommends "$@" >/dev/null
}

version=$(rustc --version | cut -d ' ' -f 2)
if ! compgen -G "$cache/rust-src/conda-meta/rust-src-$version-*" >/dev/null; then
    micromamba create -y -q -p "$cache/rust-src" -c conda-forge --no-deps "rust-src=$version"
fi

# The standard library is built from source, so that no target need be installed. These settings
# would invalidate the host's builds, and so get a folder of their own.
export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$cache/rust-src/lib/rustlib/src/rust/library
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/cross
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
