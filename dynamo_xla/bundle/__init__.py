"""Export bundles: portable StableHLO, safetensors weights and a manifest. See docs/export.md."""
