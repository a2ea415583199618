"""The Hopper kernel for decoding: cache rows on the M axis of the tensor cores, heads on N."""
