#!/bin/sh
# Unpacks Debian's arm64 Python into a folder, for qemu. It changes nothing on the system.
set -eu
mkdir -p "$1/lists/partial" "$1/cache/archives/partial"
cd "$1"
: > status
for step in update "install --download-only --no-install-recommends python3 libstdc++6"; do
    apt-get -qq -y -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o APT::Sandbox::User="$(id -un)" -o Dir::State::Lists="$PWD/lists" \
        -o Dir::State::status="$PWD/status" -o Dir::Cache="$PWD/cache" $step
done
mkdir -p root/usr/lib
ln -sfn usr/lib root/lib
for package in cache/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C root
done
rm -r lists cache status
