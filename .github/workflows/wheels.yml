name: Wheels

on:
  push:
    tags: ["*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    name: ${{ matrix.arch }}
    # Each is built and tested on its own kind of machine.
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    container:
      # The test makes a system of its own, with mounts and namespaces.
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: scripts/build-wheel --arch ${{ matrix.arch }}
      - run: scripts/test-wheel dist/*.whl
      # After the build, since this installs the headers that a build must not need.
      - run: scripts/test-bindings
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error
