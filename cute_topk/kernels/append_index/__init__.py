"""Quantises new keys and writes them to the indexer's cache."""
