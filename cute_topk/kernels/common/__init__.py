"""This package holds the device code and argument records that kernel families share, so that none imports another."""
