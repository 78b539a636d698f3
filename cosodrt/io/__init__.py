"""Reading and writing: image formats, atomic writes, the rule for overwriting, the cache and the Hugging Face hub."""
