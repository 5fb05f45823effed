"""What jaxq needs of JAX and of its compiled modules."""
