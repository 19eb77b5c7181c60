# Float32 kernels in C, built by cc, run on host cards and checked against NumPy.
version: 2
name: kernels
device: host

defaults:
  timeout: 60
  env: {OMP_NUM_THREADS: 1, OPENBLAS_NUM_THREADS: 1}

# Each case compiles a driver for its own shape, which saves its inputs and the kernel's output.
x-kernel-case: &kernel-case
  needs: [libkernels]
  build: sh build.sh driver "$kernel"
  run: cd "$NPUFLOW_WORK_DIR" && ./driver
  verify: python3 check.py "$kernel"

cases:
  - name: libkernels
    build: sh build.sh library

  - <<: *kernel-case
    name: matmul
    env: {kernel: matmul, depth: 700}
    matrix: {rows: [1, 67, 512], cols: [129, 768]}

  - <<: *kernel-case
    name: softmax
    env: {kernel: softmax}
    matrix: {rows: [3, 256], cols: [17, 2048]}

  - <<: *kernel-case
    name: layer_norm
    env: {kernel: layer_norm}
    matrix: {rows: [5, 256], cols: [33, 1536]}

  - <<: *kernel-case
    name: reduce_sum
    env: {kernel: reduce_sum, rows: 2}
    matrix: {cols: [1, 1000, 1000003]}

  # Two kernels together: softmax(Q K / sqrt(depth)) V.
  - <<: *kernel-case
    name: attention
    env: {kernel: attention, depth: 64, cols: 1024}
    matrix: {rows: [1, 1024]}
