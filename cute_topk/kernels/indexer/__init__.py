"""The indexer's scores, straight from the paged key cache: `scale[j] * sum over h of weights[r, h] * relu(q[r, h] . key[j])`."""
