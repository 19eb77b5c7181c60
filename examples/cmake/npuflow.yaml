# npuflow run examples/cmake --cards 0,1
version: 2
name: vectors
device: host
prepare: cmake -S . -B build
cases:
  - name: native
    ctest: {dir: build}
