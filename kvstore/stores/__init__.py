"""The stores: one base class that checks calls, and the subclasses that carry them out."""
