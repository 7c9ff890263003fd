"""QLoRA, from a model and a file of examples to a folder of adapters."""
