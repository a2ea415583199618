"""The attention kernel that serves every shape and format on every GPU."""
