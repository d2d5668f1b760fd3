"""Wrong results and crashes of XLA:CPU. docs/xla-workarounds.md lists them."""
