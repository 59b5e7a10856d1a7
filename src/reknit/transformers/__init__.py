"""reknit for the `Trainer` of Hugging Face Transformers. Importing this does not import that library."""

from reknit.transformers.attaching import attach

__all__ = ["attach"]
