"""Models of Hugging Face's transformers, compiled. `generate`, `pipeline` and sentence-transformers accept them."""

from treadle._transformers.models import compile

__all__ = ["compile"]
