"""Every private name of torch and JAX, and every difference between their versions."""

from dynamo_xla.compat import probes

# First, so that a missing name is explained before an import trips over it.
probes.report_on_untested_versions()
