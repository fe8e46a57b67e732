"""The front end for models of Hugging Face's transformers."""
