# `npuflow pytest` needs no such file. It is for `npuflow up`, and for overrides.
version: 2
name: pytest-example
cases:
  - name: unit
    pytest: {args: [tests/]}
    overrides:
      - {tag: slow, timeout: 5m}
