# shellcheck shell=bash
# Unpacks Debian packages of any suite into a private cache. Nothing is installed, no maintainer
# script runs, and apt checks the archive's signatures as usual.

cache=${EVPULSE_CACHE:-${XDG_CACHE_HOME:-~/.cache}/evpulse}
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

die() {
    echo "${0##*/}: $*" >&2
    exit 125
}

# cached NAME FUNCTION [ARG...]: has FUNCTION fill $cache/NAME, unless an earlier run finished it.
# FUNCTION gets the folder as its first argument. Runs side by side wait for each other.
cached() {
    local dir=$cache/$1 fill=$2
    shift 2
    [[ -e $dir/complete ]] && return
    mkdir -p "$cache"
    (
        flock 9
        [[ -e $dir/complete ]] && exit
        rm -rf "$dir"
        mkdir "$dir"
        "$fill" "$dir" "$@" >&2 9>&-
        touch "$dir/complete"
    ) 9>"$dir.lock"
}

mirror() {
    local uri=${DEBIAN_MIRROR:-}
    # shellcheck disable=SC2016 # apt expands $(REPO_URI)
    [[ $uri ]] || uri=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ $uri ]] || die "apt knows no Debian mirror: run 'apt-get update', or name one in DEBIAN_MIRROR"
    echo "$uri"
}

# private_apt DIR PROGRAM [ARG...]: runs apt-get or apt-cache on the state that open_suite made.
private_apt() {
    local state=$1/apt program=$2
    shift 2
    "$program" -qq -o "Dir::State=$state" -o "Dir::State::status=$state/status" \
        -o "Dir::Cache=$state" -o "Dir::Etc::SourceList=$state/sources.list" \
        -o "Dir::Etc::SourceParts=$state/none" -o "Dir::Etc::PreferencesParts=$state/none" \
        -o Dir::Cache::pkgcache=pkgcache.bin -o Acquire::GzipIndexes=false -o Acquire::Retries=3 \
        -o Acquire::Languages=none -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false \
        -o APT::Default-Release= -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)" "$@"
}

# open_suite DIR SUITE: makes apt state in DIR/apt for a machine with nothing installed.
open_suite() {
    local state=$1/apt uri
    [[ -r $keyring ]] || die "$keyring is missing: install debian-archive-keyring"
    uri=$(mirror)
    mkdir -p "$state"/{lists/partial,archives/partial,none}
    touch "$state/status"
    echo "deb [signed-by=$keyring] $uri $2 main" >"$state/sources.list"
    private_apt "$1" apt-get update --error-on=any
}

# unpack DIR PACKAGE...: unpacks the packages and all they depend on into DIR/root, and gives each
# program a wrapper in DIR/bin that runs it on the suite's own loader and libraries.
unpack() {
    local dir=$1 root=$1/root deb
    shift
    private_apt "$dir" apt-get install --download-only --no-install-recommends --yes "$@"
    mkdir "$root" "$dir/bin"
    for deb in "$dir"/apt/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$deb" |
            tar -x -C "$root" --no-same-owner --keep-directory-symlink \
                --exclude=./usr/share/{doc,man,locale}
    done

    local loader libraries program
    loader=$(find "$root" -type f -name 'ld-linux*.so*' -print -quit)
    libraries=$(find "$root" -name 'lib*.so.*' -printf '%h\n' | sort -u | paste -sd:)
    while read -r program; do
        cmp -s -n 4 "$program" <(printf '\177ELF') || continue
        printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' \
            "$loader" "$libraries" "$program" >"$dir/bin/${program##*/}"
    done < <(find "$root" -type f -perm -u+x -not -name '*.so*')
    chmod +x "$dir"/bin/*
}
