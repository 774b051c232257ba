# shellcheck shell=bash
# Installs what a script uses and this machine lacks. A script sources this from the top of the checkout, declares its
# needs with the `need_*` functions, and then calls `install_needs`, which lists what is missing before it installs any.
# Only apt runs as root. All else goes under target/, as the user.

venv=$PWD/target/python

missing_packages=()  # For apt to install.
missing_unpacked=()  # For apt to download, and for dpkg to unpack in target/PACKAGE.
missing_python=
missing_typescript=
# These three have the pinned packages for each folder.
declare -A missing_conda=() missing_npm=() missing_requirements=()
root_purpose=

say() {
    echo "${0##*/}: $*" >&2
}

die() {
    say "$@"
    exit 1
}

# is_installed COMMAND|/PATTERN. Looks in the system's folders and not on PATH, since a sandbox sees only /usr.
is_installed() {
    if [[ $1 == /* ]]; then
        compgen -G "$1" >/dev/null
    else
        PATH=/usr/sbin:/usr/bin:/sbin:/bin type -P "$1" >/dev/null
    fi
}

# is_pinned FOLDER PINS: whether the folder was filled with these versions.
is_pinned() {
    [[ -e $1/pinned && $(<"$1/pinned") == "$2" ]]
}

# is_outdated FOLDER SOURCE...: whether the folder has not been filled since the sources last changed.
is_outdated() {
    local made=(-name __pycache__ -o -name node_modules -o -name dist -o -name generated)
    [[ ! -e $1/installed || $(find "${@:2}" \( "${made[@]}" \) -prune -o -newer "$1/installed" -print -quit) ]]
}

# need_packages PACKAGE:PROOF...: Debian packages, each with the command or file that shows it to be there.
need_packages() {
    local entry package
    for entry; do
        package=${entry%%:*}
        if ! is_installed "${entry#*:}" && [[ " ${missing_packages[*]} " != *" $package "* ]]; then
            missing_packages+=("$package")
        fi
    done
}

# need_unpacked PACKAGE: a server that has its package's name. It goes on PATH, and the package is never installed.
need_unpacked() {
    PATH=$PATH:$PWD/target/$1/usr/bin
    type -P "$1" >/dev/null || missing_unpacked+=("$1")
}

# need_conda FOLDER PACKAGE=VERSION...: programs that Debian lacks. `scripts/test` must need none.
need_conda() {
    is_pinned "$1" "${*:2}" || missing_conda[$1]=${*:2}
}

# need_npm FOLDER PACKAGE@VERSION
need_npm() {
    is_pinned "$1" "$2" && return
    missing_npm[$1]=$2
    need_packages nodejs:node npm:npm
}

# need_requirements FOLDER FILE: a Python environment of its own.
need_requirements() {
    local pins
    pins=$(grep -v '^#' "$2" | xargs)
    is_pinned "$1" "$pins" && return
    missing_requirements[$1]=$pins
    need_venv
}

need_venv() {
    need_packages 'ca-certificates:/etc/ssl/certs/*' python3:python3 'python3-venv:/usr/lib*/python3*/ensurepip/*.py'
}

# The Python SDK and the tests' requirements, which are installed again after any change to their sources.
need_python() {
    is_outdated "$venv" proto sdk/python tests/python/requirements.txt || return 0
    missing_python=yes
    need_venv
}

# The TypeScript SDK's own tools, and a project that has installed it.
need_typescript() {
    is_outdated target/typescript proto sdk/typescript || return 0
    missing_typescript=yes
    need_packages nodejs:node npm:npm
}

# What a daemon that runs as root needs, and what the tests' helpers and most of their commands use.
need_daemon_tools() {
    need_packages curl:curl e2fsprogs:mke2fs gcc:gcc git:git iproute2:ip jq:jq libc6-dev:/usr/include/stdio.h \
        mount:mount openssl:openssl procps:ps python3:python3 util-linux:unshare
}

# What both tests/e2e and tests/python run.
need_test_programs() {
    need_daemon_tools
    need_packages default-jdk-headless:javac maven:mvn mawk:mawk nodejs:node npm:npm tmux:tmux wget:wget
    need_chromium
}

need_chromium() {
    need_packages chromium:chromium
    # Chromium depends on a session bus. If there is none, apt's own choice would bring systemd with its services.
    is_installed chromium || need_packages dbus-x11:/usr/share/dbus-1/session.conf
}

need_python_tests() {
    need_test_programs
    need_packages firefox-esr:firefox-esr 'fonts-dejavu-core:/usr/share/fonts/*/dejavu' nginx-light:nginx \
        poppler-utils:pdftoppm
    need_python
    need_typescript
    need_npm target/mcp/conformance @modelcontextprotocol/conformance@0.2.0-alpha.12
    need_npm target/mcp/server-filesystem @modelcontextprotocol/server-filesystem@2026.8.31
    need_npm target/vite vite@6.4.6
}

# need_root PURPOSE: the script will use scripts/lib/as-root.
need_root() {
    root_purpose=$1
}

install_needs() {
    local for_apt=("${missing_packages[@]}" "${missing_unpacked[@]}") package folder
    if ((${#for_apt[@]})); then
        type -P apt-get >/dev/null ||
            die "there is no apt here. Install the equivalents of these Debian packages: ${for_apt[*]}"
        root_purpose="to run apt${root_purpose:+ and $root_purpose}"
    fi
    if ((${#missing_conda[@]})); then
        type -P micromamba >/dev/null || die "install micromamba, to get ${missing_conda[*]} from conda-forge"
    fi

    list_missing
    [[ -z $root_purpose ]] || ask_for_sudo

    ((${#for_apt[@]} == 0)) || scripts/lib/as-root apt-get update -qq
    ((${#missing_packages[@]} == 0)) || install_packages
    for package in "${missing_unpacked[@]}"; do unpack_package "$package"; done
    [[ -z $missing_python ]] || install_python
    [[ -z $missing_typescript ]] || install_typescript
    for folder in "${!missing_npm[@]}"; do install_npm "$folder"; done
    for folder in "${!missing_requirements[@]}"; do install_requirements "$folder"; done
    for folder in "${!missing_conda[@]}"; do install_conda "$folder"; done
}

list_missing() {
    local lines=() package folder
    if ((${#missing_packages[@]})); then
        lines+=("apt, on the system, with their dependencies and no service started or enabled: ${missing_packages[*]}")
    fi
    for package in "${missing_unpacked[@]}"; do
        lines+=("apt, only unpacked in target/$package: $package")
    done
    if [[ $missing_python ]]; then
        lines+=("pip, in target/python: sdk/python $(sed 's/==.*//' tests/python/requirements.txt | xargs)")
    fi
    if [[ $missing_typescript ]]; then
        lines+=("npm, in sdk/typescript and target/typescript: what sdk/typescript/package.json lists")
    fi
    for folder in "${!missing_npm[@]}"; do
        lines+=("npm, in $folder: ${missing_npm[$folder]}")
    done
    for folder in "${!missing_requirements[@]}"; do
        lines+=("pip, in $folder: ${missing_requirements[$folder]}")
    done
    for folder in "${!missing_conda[@]}"; do
        lines+=("micromamba, in $folder: ${missing_conda[$folder]}")
    done
    ((${#lines[@]})) || return 0
    say "this will install"
    printf '  with %s\n' "${lines[@]}" >&2
}

ask_for_sudo() {
    ((EUID != 0)) || return 0
    type -P sudo >/dev/null || die "needs root $root_purpose, and there is no sudo. Install it, or run this as root"
    say "using sudo $root_purpose"
    # `sudo -v` would ask for a password even of some users who may run every command without one.
    sudo true || die "needs root $root_purpose, and sudo refused"
    # A build can outlast sudo's memory of the password, so that is renewed until the script ends.
    while sleep 20 && kill -0 $$ && sudo -n -v; do :; done </dev/null &>/dev/null &
    disown
}

install_packages() {
    # With --no-remove, a conflict with a package of the user's is an error.
    local install=(apt-get install -y --no-install-recommends --no-remove "${missing_packages[@]}") new
    new=$("${install[@]}" --simulate | awk '$1 == "Inst" && $3 !~ /^\[/ { printf "%s ", $2 }') ||
        die "apt cannot install ${missing_packages[*]}"
    # Packages' scripts find the programs in no-services/ first. Ubuntu's needrestart would restart the user's services.
    scripts/lib/as-root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 NEW_PACKAGES="$new" \
        "${install[@]}" -qq -o DPkg::Path="$PWD/scripts/lib/no-services:/usr/sbin:/usr/bin:/sbin:/bin" </dev/null
}

# The folder appears only when it is complete.
unpack_package() {
    local partial=target/$1.partial
    rm -rf "$partial" "target/$1"
    mkdir -p "$partial"
    env -C "$partial" apt-get download -qq -o APT::Sandbox::User=root "$1"
    dpkg-deb --extract "$partial"/*.deb "$partial"
    rm "$partial"/*.deb
    mv "$partial" "target/$1"
}

# pip_install FOLDER ARGUMENT...
pip_install() {
    local python suitable='import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'
    if [[ ! -x $1/bin/pip ]]; then
        for python in python3 /usr/bin/python3 ''; do
            [[ $python ]] || die "needs Python 3.11 or later, with venv, as python3"
            ! "$python" -c "$suitable" 2>/dev/null || break
        done
        "$python" -m venv "$1"
    fi
    # Most modules are never imported, so none is compiled ahead.
    "$1/bin/pip" install -q --no-compile --disable-pip-version-check "${@:2}"
}

# pip builds and installs a folder anew each time.
install_python() {
    pip_install "$venv" -r tests/python/requirements.txt './sdk/python[inspect]'
    touch "$venv/installed"
}

install_requirements() {
    local pins
    read -ra pins <<<"${missing_requirements[$1]}"
    pip_install "$1" "${pins[@]}"
    echo "${pins[*]}" >"$1/pinned"
}

# npm_install FOLDER [PACKAGE]...
npm_install() {
    npm install --loglevel error --no-audit --no-fund --ignore-scripts --prefix "$@"
}

install_npm() {
    npm_install "$1" "${missing_npm[$1]}"
    echo "${missing_npm[$1]}" >"$1/pinned"
}

# Installs the packed SDK outside the checkout, as a user would, and compiles its tests there against what was packed.
install_typescript() {
    local sdk=$PWD/sdk/typescript project
    project=$(mktemp -d)
    npm_install "$sdk"
    env -C "$sdk" npm pack --silent --pack-destination "$project" >/dev/null
    echo '{"type": "module"}' >"$project/package.json"
    npm_install "$project" "$project"/*.tgz @types/node@20.19.43
    cp "$sdk"/test/*.ts "$project"
    env -C "$project" "$sdk/node_modules/.bin/tsc" --strict --target es2022 --lib es2023,esnext.disposable \
        --module nodenext --types node driver.ts idioms.ts
    mkdir -p target
    rm -rf target/typescript
    mv "$project" target/typescript
    touch target/typescript/installed
}

install_conda() {
    local pins
    read -ra pins <<<"${missing_conda[$1]}"
    rm -rf "$1"
    micromamba create -q -y -p "$PWD/$1" --override-channels -c conda-forge "${pins[@]}"
    echo "${pins[*]}" >"$1/pinned"
}

# Makes a debug build, unless SANDBOXD_BINARY names a daemon.
build_daemon() {
    [[ -z ${SANDBOXD_BINARY-} ]] || return 0
    cargo build
    export SANDBOXD_BINARY=${CARGO_TARGET_DIR:-target}/debug/sandboxd
}

# The variable that names a program through which cargo runs what it has built.
cargo_runner_variable() {
    echo "CARGO_TARGET_$(rustc --print host-tuple | tr a-z- A-Z_)_RUNNER"
}
