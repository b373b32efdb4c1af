#!/usr/bin/env bash
# Build a local Python base image, for machines that cannot reach an image registry.
# It needs root and debootstrap, and trusts the certificate authorities that this machine does.
set -euo pipefail
tag=$1
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$root" >&2
bundle=/etc/ssl/certs/ca-certificates.crt
cp "$bundle" "$root$bundle"
tar -C "$root" -c . | docker import \
    --change "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
    --change "ENV PIP_CERT=$bundle SSL_CERT_FILE=$bundle" \
    --change "ENV HF_HUB_DISABLE_XET=${HF_HUB_DISABLE_XET:-0}" - "$tag"
