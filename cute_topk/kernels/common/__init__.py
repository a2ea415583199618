"""Device code and argument records that several kernel families share. No family imports another."""
