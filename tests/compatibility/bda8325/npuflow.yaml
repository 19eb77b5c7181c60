version: 2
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
    run: 'cd "$NPUFLOW_WORK_ROOT"; test -e once || { touch once; exit 1; }'
  - {name: known, xfail: a known fault, run: "false"}
  - {name: skipped, skip: not on this card, run: "true"}
  - {name: reference, card: false, run: "true"}
  - {name: no bf16, run: "echo no bf16 here; exit 77", tags: [half]}
  - {name: wide, cards: 2, locks: [link], run: "true"}
  - name: measured
    metrics: {latency_us: {better: lower, tolerance: 5%}}
    run: printf '{"latency_us":%s}' "${LATENCY:-10}" > "$NPUFLOW_METRICS"
  - {name: last, after: [softmax, flaky, known, wide, measured], group: g, run: 'sleep "${HOLD_S:-0}"'}
