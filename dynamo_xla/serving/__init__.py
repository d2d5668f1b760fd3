"""An inference server: generation, embeddings, reranking, classification and plain tensors."""
