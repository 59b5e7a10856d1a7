"""reknit for Lightning's `Trainer`, under either import name. Importing this does not import Lightning."""

from reknit.lightning.attaching import attach

__all__ = ["attach"]
