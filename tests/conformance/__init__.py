"""PyTorch's own op and module samples through the real backend. See docs/op-support.md."""
