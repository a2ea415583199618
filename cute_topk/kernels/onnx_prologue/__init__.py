"""This kernel does, in one launch, all that ONNX Runtime's SparsePagedAttention does before the attention itself."""
