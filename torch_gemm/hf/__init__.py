"""All that knows transformers. Nothing here is imported until a model of that library is met."""
