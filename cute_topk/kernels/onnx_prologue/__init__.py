"""All that ONNX Runtime's SparsePagedAttention does before it attends, in one launch."""
