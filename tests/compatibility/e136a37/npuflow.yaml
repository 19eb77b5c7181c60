version: 1
name: kernels
device: host
fatal_markers: ["^ERROR"]
defaults: {env: {LEVEL: "2"}}
cases:
  - {name: library, build: sleep 0.05}
  - name: softmax
    needs: [library]
    matrix: {dtype: [fp16, fp32]}
    build: "true"
    run: sleep 0.05
    verify: "true"
  - {name: broken, run: "echo wrong sum; exit 3"}
  - {name: blocked, needs: [broken], run: "true"}
  - name: flaky
    retries: 1
    run: 'cd "$NPUFLOW_WORK_DIR"; test -e once || { touch once; exit 1; }'
  - {name: known, xfail: a known fault, build: "false"}
  - {name: skipped, skip: not on this card, run: "true"}
  - {name: reference, card: false, run: "false; echo only the last line counts"}
  - {name: last, after: [softmax, flaky, known], group: g, run: 'sleep "${HOLD_S:-0}"'}
