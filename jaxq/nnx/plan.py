from jaxq.layers.plan import Pack

__all__ = ["Pack"]
