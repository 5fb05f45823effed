"""jaxq's own files."""
