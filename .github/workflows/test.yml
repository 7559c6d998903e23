name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Install a Vulkan device, Oclgrind and the compilers (the runner has Chrome)
        run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers libvulkan1 oclgrind g++-aarch64-linux-gnu qemu-user glslang-tools
      - run: make lint
      - run: make test
      - run: make test-languages
      - run: make score
