"""Captions, pictures and tokens, from the files that people have."""
