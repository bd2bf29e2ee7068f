"""onav's version. The package's metadata takes it from here.

It must stay out of every fingerprint and job.json, or an upgrade would make stored folders stale.
"""

__version__ = "0.3.0"
