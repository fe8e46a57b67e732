"""The PyTorch front end. Nothing here is imported until a module is."""
