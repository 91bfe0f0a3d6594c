# Tests every change, and each night the kernel matrix. A tag such as v0.2.0 is also released, to the registry whose host
# is in the repository's variable REGISTRY.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {script: .ci/run}
          - {script: scripts/slow}
          # The versions that upstream supports, from its own releases.
          - {script: scripts/test, kubernetes: 1.35.8, containerd: 2.3.4}
          - {script: scripts/test, kubernetes: 1.36.3, containerd: 2.3.4}
          - {script: scripts/test, kubernetes: 1.37.3, containerd: 2.4.0}
    env:
      CRI_JANITOR_TEST_KUBERNETES: ${{ matrix.kubernetes }}
      CRI_JANITOR_TEST_CONTAINERD: ${{ matrix.containerd }}
    runs-on: ubuntu-24.04
    # The tests take programs from Debian's archive. A node's containerd cannot keep its state on an overlay.
    container:
      image: rust:1-bookworm
      options: --privileged
      volumes: [/var/tmp]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # the upgrade test builds an earlier commit
      - run: apt-get -qq update && git config --global --add safe.directory "$PWD"
      - run: rustup component add clippy rustfmt
      - run: ${{ matrix.script }}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: failure()
        with:
          name: logs-${{ strategy.job-index }}
          path: target/tmp/*-logs

  advisories:
    runs-on: ubuntu-24.04
    container: rust:1-bookworm
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: |
          "$(scripts/fetch cargo-deny)/cargo-deny" --locked check advisories

  kernels:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        kernel: ["5.10", "6.1", "6.12"]
    runs-on: ubuntu-24.04
    # The kernels and containerd come from Debian's archive. The runner has KVM.
    container:
      image: rust:1-bookworm
      options: --privileged
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: apt-get -qq update && scripts/matrix ${{ matrix.kernel }}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: failure()
        with:
          name: logs-${{ matrix.kernel }}
          path: target/tmp/matrix-logs

  package:
    runs-on: ubuntu-24.04
    container:
      image: rust:1-bookworm
      options: --privileged
      volumes: [/var/tmp]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0
      - run: apt-get -qq update && git config --global --add safe.directory "$PWD"
      - run: scripts/package
      - name: Install the .deb and roll the image out
        if: github.ref_type == 'tag'
        run: CRI_JANITOR_TEST_PACKAGES="$PWD/target/dist" scripts/test --test deploy -- --include-ignored
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: packages
          path: target/dist

  # The runner's image has Docker, kind, kubectl and helm.
  kind:
    needs: package
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: packages
          path: packages
      - run: scripts/kind packages/*.oci.tar

  plugin:
    strategy:
      matrix:
        include:
          - {os: ubuntu-24.04, platform: linux-amd64, target: x86_64-unknown-linux-musl}
          - {os: ubuntu-24.04-arm, platform: linux-arm64, target: aarch64-unknown-linux-musl}
          - {os: macos-15, platform: darwin-amd64, target: x86_64-apple-darwin}
          - {os: macos-15, platform: darwin-arm64, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: rustup target add ${{ matrix.target }}
      # Its TLS library has parts in C.
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y musl-tools
      - run: cargo build --locked --release --package kubectl-janitor --target ${{ matrix.target }}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ matrix.platform }}
          path: target/${{ matrix.target }}/release/kubectl-janitor

  release:
    if: github.ref_type == 'tag'
    needs: [test, advisories, package, kind, plugin]
    runs-on: ubuntu-24.04
    container: rust:1-bookworm
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
      id-token: write # cosign signs as this workflow
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: packages
          path: packages
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: "*-a??64"
          path: plugins
      - run: scripts/release packages plugins
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
          GH_TOKEN: ${{ github.token }}
