"""Reading and writing: image formats, files that appear whole or not at all, the cache and the hub."""
