# Tests every change, and each night the kernel matrix. A tag such as v0.1.0 is also packaged and released.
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
        script: [.ci/run, scripts/slow]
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
    if: github.ref_type == 'tag'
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
      - name: Check that the tag is the version
        run: ls "target/dist/cri-janitor-${GITHUB_REF_NAME#v}-linux-"*
      - name: Install the .deb and roll the image out
        run: CRI_JANITOR_TEST_PACKAGES="$PWD/target/dist" scripts/test --test deploy -- --include-ignored
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: packages
          path: target/dist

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
    needs: [test, advisories, package, plugin]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      - run: |
          home=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY builds=()
          for platform in {linux,darwin}-{amd64,arm64}; do builds+=("$platform=$platform/kubectl-janitor"); done
          plugin/package "$home" "$home/releases/download/$GITHUB_REF_NAME" "${builds[@]}"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes packages/* kubectl-janitor-* janitor.yaml
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
